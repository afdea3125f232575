"""In transformers and sentence-transformers, a folder gives our result or is refused."""

import json
import shutil

import numpy as np
import pytest
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.models.pretrained import TORCH_FILE
from tests.conversion.samples import add_sentence_modules, in_torch, results, write_bert
from tests.encoder.samples import TEXT, call, edit_config, weights, write_source
from tests.exporting.samples import CONVERTED, LONGEST, MODELS, encoded, texts, write
from tests.formats.write import logits
from tests.needs import ROOT, needs, slow, slow_except
from tests.tasks.samples import COLOURS, task_config, write_lines

pytestmark = pytest.mark.usefixtures("full_precision")


def auto_class(kind):
    return getattr(transformers, "AutoModel" + "".join(kind.partition("For")[1:]))


def stored(folder):
    return json.loads((folder / "config.json").read_text())


@needs("compare")
@pytest.mark.parametrize("name", slow_except(MODELS, "tagger", "cap and sinks", "ModernBERT's reranker"))
def test_with_the_flag_it_gives_our_results_from_the_tokenizers_output(name, tmp_path):
    ours = write(tmp_path, *MODELS[name])
    kind = type(ours).__name__
    theirs, report = auto_class(kind).from_pretrained(tmp_path, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values())
    for inputs in (encoded(kind), encoded(kind, "left"), encoded(kind, lengths=(20, 3))):
        np.testing.assert_allclose(
            in_torch(theirs.requires_grad_(False), inputs), results(call(ours, **inputs)), atol=1e-4
        )


@needs("compare")
@pytest.mark.parametrize("name", ["tagger", "ModernBERT"])
def test_without_the_flag_it_is_refused(name, tmp_path):
    kind = type(write(tmp_path, *MODELS[name])).__name__
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        auto_class(kind).from_pretrained(tmp_path)
    with pytest.raises(Exception, match=r"attention_window|local_attention|NoneType"):
        getattr(transformers, kind).from_pretrained(tmp_path)


@needs("compare")
def test_too_long_an_input_is_refused(tmp_path):
    write(tmp_path, *MODELS["tagger"])
    with pytest.raises(ValueError, match=f"the model takes {LONGEST}"):
        in_torch(transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True), {"input_ids": [[5] * 301]})


@needs("compare")
@pytest.mark.parametrize("name", ["tagger", slow("ELECTRA's answerer"), slow("cap and sinks"), slow("ModernBERT's LM")])
def test_it_trains_with_our_gradients_and_opens_here_again(name, tmp_path):
    import jax
    import optax
    import torch

    ours = write(tmp_path / "start", *MODELS[name])
    inputs, is_qa = encoded(kind := type(ours).__name__), "answerer" in name
    labels = inputs["input_ids"] % 2
    targets = {"start_positions": labels[:, 4], "end_positions": labels[:, 5] + 2} if is_qa else {"labels": labels}

    def loss(model):
        out = model(**inputs)
        scores = (out.start_logits, out.end_logits) if is_qa else (out.logits,)
        each = map(optax.softmax_cross_entropy_with_integer_labels, scores, targets.values())
        return sum(x.mean() for x in each) / len(scores)

    theirs = auto_class(kind).from_pretrained(tmp_path / "start", trust_remote_code=True).train()
    theirs.gradient_checkpointing_enable()
    theirs(**{key: torch.tensor(x) for key, x in (inputs | targets).items()}).loss.backward()
    torch.optim.SGD(theirs.parameters(), lr=1).step()
    theirs.save_pretrained(tmp_path / "trained")

    trained, gradients = lf.load_model(tmp_path / "trained"), weights(jax.jit(jax.grad(loss))(ours))
    assert (type(trained), trained.config.input_plan) == (type(ours), ours.config.input_plan)
    assert max(np.abs(x).max() for x in gradients.values()) > 0.01
    for key, after in weights(trained).items():
        np.testing.assert_allclose(weights(ours)[key] - after, gradients[key], atol=2e-4, err_msg=key)


@needs("compare")
@pytest.mark.parametrize("pooling", ["mean_tokens", slow("cls_token")])
def test_sentence_transformers_gives_the_vectors_of_embed(pooling, tmp_path):
    from sentence_transformers import SentenceTransformer

    source = add_sentence_modules(
        write_bert(tmp_path / "short", "Model"), {f"pooling_mode_{pooling}": True}, "Normalize"
    )
    lf.convert(
        source,
        tmp_path / "long",
        max_length=200,
        window=8,
        global_tokens="none" if "cls" in pooling else None,
        for_training=True,
    )
    given = [TEXT[:400], "for", TEXT[900:1000]]
    theirs = SentenceTransformer(str(tmp_path / "long"), trust_remote_code=True).encode(given)
    np.testing.assert_allclose(theirs, lf.embed(tmp_path / "long", given), atol=1e-4)
    with pytest.raises(ValueError, match="trust_remote_code"):
        SentenceTransformer(str(tmp_path / "long"))


@needs("compare")
@needs("gate")
def test_a_cross_encoder_and_a_pipeline_give_the_results_of_predict(tmp_path):
    from sentence_transformers import CrossEncoder

    write(tmp_path / "pairs", "LongformerForSequenceClassification", CONVERTED | {"num_labels": 1})
    pairs = list(zip(texts(5, 70), texts(200, 9), strict=True))
    theirs = CrossEncoder(str(tmp_path / "pairs"), trust_remote_code=True).predict(pairs, activation_fn=lambda x: x)
    np.testing.assert_allclose(theirs, [x["value"] for x in lf.predict(tmp_path / "pairs", pairs)], atol=1e-4)

    write(tmp_path / "one", "LongformerForSequenceClassification", CONVERTED | {"id2label": COLOURS})
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "one"), trust_remote_code=True, top_k=None)
    for own, ours in zip(pipeline(texts(250, 9)), lf.predict(tmp_path / "one", texts(250, 9)), strict=True):
        assert {x["label"]: x["score"] for x in own} == pytest.approx(ours["probabilities"], abs=1e-4)


@needs("compare")
@needs("slow")
def test_the_papers_path_gives_stock_longformers(tmp_path):
    lf.convert(write_source(tmp_path / "roberta"), tmp_path / "long", max_length=64, window=8)
    (tmp_path / "text.txt").write_text(TEXT)
    mlm = lf.load_config("mlm")
    mlm.update(init_from=str(tmp_path / "long"), max_steps=1, data={"path": str(tmp_path / "text.txt")})
    mlm.stages.update(length=64, batch_size=4)
    lf.train(mlm, tmp_path / "mlm")
    data = write_lines(tmp_path / "a.jsonl", [{"text": TEXT[n * 50 :][:99], "label": "ab"[n % 2]} for n in range(20)])
    lf.train(task_config("classification", tmp_path / "mlm" / "model", data, max_steps=1), tmp_path / "tuned")

    for folder in ("long", "mlm/model", "tuned/model"):
        ours, folder = lf.load_model(tmp_path / folder), tmp_path / folder
        theirs = auto_class(type(ours).__name__).from_pretrained(folder).requires_grad_(False)
        assert type(theirs) is getattr(transformers, type(ours).__name__)
        for length in (15, 64):
            inputs = dict(
                transformers.AutoTokenizer.from_pretrained(folder)(
                    [TEXT], truncation=True, max_length=length, return_tensors="np"
                )
            )
            np.testing.assert_allclose(in_torch(theirs, inputs), results(call(ours, **inputs)), atol=1e-4)


@pytest.mark.parametrize(
    "fields", [{}, {"global_tokens": "first"}, {"dense_length": 9}, {"restarts": CONVERTED["restarts"]}], ids=str
)
def test_only_a_model_that_transformers_expresses_is_stock(fields, tmp_path):
    model = write(tmp_path, "LongformerModel", fields)
    assert stored(tmp_path)["model_type"] == ("longformer_jax" if fields else "longformer")
    assert ("auto_map" in stored(tmp_path), (tmp_path / TORCH_FILE.name).exists()) == (bool(fields),) * 2
    assert lf.LongformerConfig.from_dict(stored(tmp_path)) == model.config


def test_we_never_run_a_folders_code_and_export_replaces_it(tmp_path):
    write(tmp_path / "model", *MODELS["tagger"])
    (tmp_path / "model" / TORCH_FILE.name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    lf.export(tmp_path / "model", tmp_path / "new", "transformers")
    assert (tmp_path / "new" / TORCH_FILE.name).read_bytes() == TORCH_FILE.read_bytes()
    assert lf.predict(tmp_path / "model", texts(9))[0]["tags"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("version", "name"), [(1, "classification/model"), (2, "classification/model"), slow(2, "lora/adapter")]
)
def test_export_rewrites_a_released_folder(version, name, tmp_path, capsys):
    home = shutil.copytree(ROOT / "tests" / "formats" / str(version), tmp_path / "copy")
    assert (
        main(["export", "--model", str(home / name), "--output", str(tmp_path / "new"), "--format", "transformers"])
        == 0
    )
    is_stock = lf.load_model(home / name).config.global_tokens == "none"
    assert (stored(tmp_path / "new")["model_type"] == "longformer") == is_stock == (version == 1)
    assert ("trust_remote_code" in capsys.readouterr().out) != is_stock
    expected = json.loads((home / "expected.json").read_text())["models"][name]
    assert logits(expected["class"], tmp_path / "new") == pytest.approx(expected["logits"], abs=1e-5)
    assert (tmp_path / "new" / "task.json").exists()


def test_a_released_embedder_keeps_its_global_first_token_and_anothers_has_none(tmp_path):
    write(tmp_path, "LongformerModel", {})
    add_sentence_modules(tmp_path, {"pooling_mode_cls_token": True})
    assert lf.load_model(tmp_path).config.global_tokens == "first"
    edit_config(tmp_path, format_version=None)
    assert lf.load_model(tmp_path).config.global_tokens == "none"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model", "model", "transformers"), "already holds a model"),
        (("model", "model/tokenizer.json", "transformers"), "is a file"),
        (("model", "new", "transformers", "int8"), "Only an ONNX graph"),
        (("model", "new", "torch"), "format must be one of"),
        (("model", "new"), r"needs torch.*\[onnx\]"),
        ((ROOT / "tests/formats/2/char-lm", "new", "transformers"), "only an encoder"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch):
    write(tmp_path / "model", "LongformerModel", {})
    monkeypatch.setattr("longformer_jax.exporting.export.find_spec", lambda name: None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        lf.export(*arguments)
    assert not (tmp_path / "new").exists()

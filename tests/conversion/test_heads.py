"""A converted model keeps its head, and follows the global tokens that it records."""

import json

import numpy as np
import pytest
import safetensors.numpy
import transformers

import longformer_jax as lf
from longformer_jax.cli import main
from longformer_jax.data.sequences import Layout, Piece
from longformer_jax.layers.inputs import planned_globals
from tests.conversion.samples import TAGS, in_torch, results, with_positions, write_bert, write_with_transformers
from tests.encoder.samples import TEXT, call, edit_tensors, randomized, small_config, small_tokenizer, write_source
from tests.needs import needs
from tests.tasks.samples import started, task_config, write_lines

pytestmark = pytest.mark.usefixtures("full_precision")

HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")
QUICK = {("Bert", HEADS[0]), ("DistilBert", HEADS[0]), ("Electra", "ForMaskedLM"), ("MPNet", HEADS[2])}


@needs("compare")
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        pytest.param(kind, head, marks=[] if (kind, head) in QUICK else needs("slow"))
        for kind in ("Bert", "Roberta", "DistilBert", "Electra", "MPNet")
        for head in (*HEADS, "ForMaskedLM")
    ],
)
def test_each_head_gives_its_sources_logits_and_transformers_opens_or_refuses_it(kind, head, tmp_path):
    narrow = {"embedding_size": 24 if head == HEADS[1] else 10} if kind == "Electra" else {}
    source, tokenizer = write_with_transformers(tmp_path / "source", kind, head, **narrow)
    report = lf.convert(tmp_path / "source", tmp_path / "long", max_length=64, window=38)
    model = lf.load_model(tmp_path / "long")
    assert type(model).__name__ == f"Longformer{head}"
    assert "Not kept: nothing" in report
    assert model.config.label_names == TAGS or not head.endswith("Classification")

    def pairs(length):
        texts = (["the target", "a list"], [TEXT[:900], TEXT[900:930]])
        inputs = tokenizer(*texts, truncation=True, max_length=length, padding=True, return_tensors="np")
        return {name: x[None] if head == HEADS[3] else x for name, x in inputs.items()}

    def assert_same(ours, theirs, inputs):
        real = inputs["attention_mask"] == 1 if ours.ndim > 2 and head not in (HEADS[0], HEADS[3]) else ...
        np.testing.assert_allclose(ours[:, real], theirs[:, real], atol=1e-4)

    assert_same(results(call(model, **pairs(20))), in_torch(source, pairs(20)), pairs(20))
    is_stock = head == "ForMaskedLM" and kind not in ("MPNet", "Electra")
    assert ("trust_remote_code=True" in report) != is_stock
    peer, loading = getattr(transformers, f"AutoModel{head}").from_pretrained(
        tmp_path / "long", output_loading_info=True, trust_remote_code=not is_stock
    )
    assert not any(loading.values())
    long = pairs(64)
    assert_same(
        results(call(lf.load_model(tmp_path / "long"), **long)), in_torch(peer.requires_grad_(False), long), long
    )


@needs("compare")
def test_mpnets_bias_reaches_the_band_and_every_global_pair(tmp_path):
    """Against transformers' own layers, under a dense mask, at distances beyond the last bucket."""
    import torch

    source, _ = write_with_transformers(tmp_path / "source", "MPNet", "Model", length=150)
    model = lf.load_model(
        tmp_path / "source", attention_window=8, attention_dilation=((1, 2, 3),) * 2, dense_length=None, restarts=None
    )
    ids, places = np.random.default_rng(0).integers(5, 300, (1, 150)), np.array([[149, 0, 70, 70, -1]])
    ahead, stride = np.arange(150) - np.arange(150)[:, None], np.array([1, 2, 3])[:, None, None]
    is_global = np.isin(np.arange(150), places)
    pattern = ((ahead % stride == 0) & (np.abs(ahead) <= 4 * stride)) | is_global | is_global[:, None]
    mask = torch.tensor(np.where(pattern, 0, -np.inf)[None])
    theirs = source.encoder(source.embeddings(torch.tensor(ids)), attention_mask=mask, output_attentions=True)
    ours = call(model, input_ids=ids, global_indices=places, output_attentions=True)
    np.testing.assert_allclose(ours.last_hidden_state, theirs[0], atol=1e-4)
    np.testing.assert_allclose(ours.attentions[1].to_dense(), theirs[1][1], atol=1e-5)


def test_the_report_and_the_folder_of_a_tagger(tmp_path):
    source = write_bert(tmp_path / "source", HEADS[1])
    report = lf.convert(source, tmp_path / "long", max_length=60, window=8)
    assert "the token classification head (3 labels: O, B-X, I-X)" in report
    assert "At length: on 60 tokens" in report
    assert "on 5 overlapping pieces. Its tags have an F1 of" in report
    stored = json.loads((tmp_path / "long" / "config.json").read_text())
    assert (stored["global_tokens"], stored["dense_length"], stored["format_version"]) == ("special", 20, 3)
    old, new = (safetensors.numpy.load_file(tmp_path / x / "model.safetensors") for x in ("source", "long"))
    rows = old["bert.embeddings.position_embeddings.weight"]
    expected = [*rows, *rows[1:-1], *rows[1:-1], *rows[1:5]]
    np.testing.assert_equal(new["longformer.embeddings.position_embeddings.weight"][1:], expected)

    lf.convert(tmp_path / "long", tmp_path / "longer", max_length=99)
    longer = lf.load_model(tmp_path / "longer")
    assert (longer.config.label_names, longer.config.global_tokens) == (TAGS, "special")
    np.testing.assert_equal(np.asarray(longer.classifier.kernel[...]).T, old["classifier.weight"])


@pytest.mark.parametrize(("head", "first", "used"), [(HEADS[1], 1, 256), (HEADS[2], 24, 384)])
@pytest.mark.usefixtures("unchecked_conversion")
def test_rows_that_fine_tuning_did_not_reach_end_the_table(head, first, used, tmp_path):
    source, rows = with_positions(tmp_path / "source", head, 400)

    def converted(origin, name, **options):
        lf.convert(origin, tmp_path / name, **options)
        model = lf.load_model(tmp_path / name)
        return model.config, np.asarray(model.longformer.embeddings.position[1:])

    config, table = converted(source, "long", max_length=1000)
    assert (config.attention_window, config.source_max_length, config.dense_length) == (used, used, 400)
    repeated = [*rows[:used], *[*rows[first : used - 1]] * 4]
    np.testing.assert_equal(table, [*repeated[: 600 + used], *rows[used:]])
    assert converted(tmp_path / "long", "same", max_length=1000)[0] == config
    assert converted(tmp_path / "long", "longer", max_length=1100)[0].dense_length == used
    for name, options in {"wide": {"window": 512}, "copied": {"positions": "copy"}}.items():
        config, table = converted(source, name, max_length=1000, **options)
        assert (config.attention_window, config.moved_positions) == (512, 0)
        np.testing.assert_equal(table[:400], rows)


@pytest.mark.usefixtures("unchecked_conversion")
def test_short_text_still_gets_the_sources_rows_that_were_moved(tmp_path):
    source, _ = with_positions(tmp_path / "source", HEADS[1], 300)
    ids = small_tokenizer("bert")(text := "a " * 290, return_tensors="np")["input_ids"]
    lf.convert(source, tmp_path / "dense", max_length=300, window=600)
    expected = call(lf.load_model(tmp_path / "dense").longformer, input_ids=ids).last_hidden_state.mean(axis=1)
    np.testing.assert_allclose(lf.embed(source, [text], pooling="mean"), expected, atol=1e-5)


@needs("slow")
@pytest.mark.parametrize("head", [*HEADS, "Model", "ForMaskedLM"])
def test_the_check_at_length_sees_a_model_that_has_fallen_apart(head, tmp_path, caplog):
    source = write_source(tmp_path / "source") if head == "ForMaskedLM" else write_bert(tmp_path / "source", head)

    def cosine(name, **options):
        report = lf.convert(source, tmp_path / name, **options)
        return float(report.split("mean cosine of ")[1].split()[0])

    if head == HEADS[2]:  # the question alone is longer than this source
        assert "At length" not in lf.convert(source, tmp_path / "long", max_length=99)
    else:
        assert cosine("sound", max_length=21, window=64) > cosine("broken", max_length=21, window=2, dilation=9) + 0.01


@pytest.mark.parametrize("architectures", [["BertCRF"], ["MeanPooledBertForSequenceClassification"], None])
@pytest.mark.usefixtures("unchecked_conversion")
def test_a_head_that_we_cannot_express_is_refused(architectures, tmp_path, capsys):
    source = write_bert(tmp_path / "source", architectures=architectures)
    edit_tensors(source, lambda arrays: arrays | {"crf.transitions": np.zeros((3, 3), np.float32)})
    name = architectures[0] if architectures else "a class that config.json does not name"
    with pytest.raises(ValueError, match=f"has the head of {name}, .*--encoder_only"):
        lf.convert(source, tmp_path / "long", max_length=30)
    assert not (tmp_path / "long").exists()
    report = lf.convert(source, tmp_path / "long", max_length=30, encoder_only=True)
    assert "Not kept: classifier.bias, classifier.weight, crf.transitions (the encoder alone" in report
    assert "a LongformerModel" in report
    assert main(["predict", "--model", str(source), "--data", __file__]) == 2
    assert f"has the head of {name}, which Longformer cannot express" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(("first", "second"), [(5, None), (0, None), (3, 9), (9, 3), (4, 4), (70, 65), (2, 0)])
def test_a_model_call_and_the_tasks_choose_the_same_global_tokens(family, first, second):
    tokenizer = small_tokenizer(family)
    special = {"pad_token_id": tokenizer.pad_token_id, "sep_token_id": tokenizer.sep_token_id}
    config = small_config(vocab_size=400, global_tokens="special", **special)
    layout = Layout(tokenizer, 2, lambda texts: config.input_plan.global_positions(texts, "first token"))
    piece = Piece(np.full(first, 7), None if second is None else np.full(second, 8))
    batch = layout.pad([piece], 150, 64)
    ids = batch["input_ids"][0]
    specials = set(np.flatnonzero(np.isin(ids, [tokenizer.cls_token_id, tokenizer.sep_token_id])))
    expected = specials | set(np.flatnonzero(ids == (7 if first <= second else 8))[:60] if second else ())
    assert set(batch["global_indices"][0]) - {-1} == expected
    for shift in (0, 5):  # padding on the left
        given = config, np.roll(batch["input_ids"], shift), None, np.roll(batch["attention_mask"], shift)
        for named, wanted in (("first token", expected), ("none", specials)):
            assert {x - shift for x in planned_globals(*given, named)[0].tolist() if x >= 0} == wanted


@needs("slow")
def test_a_call_follows_the_record_unless_it_names_its_own():
    recorded, plain = (randomized(lf.LongformerModel, small_config(global_tokens=x)) for x in ("special", "none"))
    ids = np.array([[0, *range(3, 30), 2, 1]])

    def hidden(model, **inputs):
        return call(model, input_ids=ids, attention_mask=ids != 1, **inputs).last_hidden_state

    np.testing.assert_allclose(hidden(recorded), hidden(plain, global_indices=np.array([[0, 28]])), atol=1e-5)
    np.testing.assert_allclose(hidden(recorded, global_indices=np.array([[-1]])), hidden(plain), atol=1e-5)
    assert np.abs(hidden(recorded) - hidden(plain)).max() > 0.1


@pytest.mark.parametrize(("setting", "count"), [(None, 2), ("none", 0)])
def test_fine_tuning_keeps_a_short_models_head_and_global_tokens(setting, count, tmp_path):
    rows = [{"tokens": TEXT.split()[n : n + 3], "tags": list(TAGS)} for n in range(9)]
    changes = {"model.global_tokens": setting, "stages.length": 32, "data.pack": False}
    task, stage = started(
        task_config("tagging", write_bert(tmp_path / "a", HEADS[1]), write_lines(tmp_path / "b.jsonl", rows), **changes)
    )
    assert "classifier.weight" in task.starting_model.arrays
    assert task.predictor.config.dense_length is None
    assert task.batch(stage, 0).get("global_indices", np.zeros((1, 0))).shape[1] == count

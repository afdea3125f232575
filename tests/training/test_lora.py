"""LoRA and freezing: what is trained, what is stored, and what the run hands over."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import longformer_jax as lf
from benchmarks.tools.cards import card_mesh
from benchmarks.tools.steps import shipped_step
from longformer_jax.cli.overrides import with_overrides
from longformer_jax.errors import UsageError
from longformer_jax.models.pretrained import named_arrays, with_arrays, with_copies
from longformer_jax.training.config import UsualRate, resolve, split_stages
from longformer_jax.training.lora import Adaptation, merged
from longformer_jax.training.run import checkpoints
from longformer_jax.training.run.model import model_folder
from longformer_jax.training.run.workdir import Workdir
from longformer_jax.training.step import StageProgram
from tests.encoder.samples import MODERN, TEXT, edit_config, edit_tensors, randomized, write_source
from tests.led.samples import write_bart
from tests.needs import ROOT, needs, slow_except
from tests.tasks.samples import COLOURS, started, task_config, text_with, tiny_config, write_lines, write_model
from tests.training.runs import one_device, regression_config, results

IDS = np.array([[2, 7, 9, 11, 6, 5, 12, 8, 13, 3]])
LED = {"vocab_size": 20, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "attention_window": 4}
LED |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_encoder_position_embeddings": 16}
CHARACTERS = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
# In one layer, the first token alone reaches a classifier, and it is global.
LOCAL = tuple(f"layers.0.attention.{name}." for name in ("query", "key", "value"))
MODELS = {
    "classifier": lambda: (lf.LongformerForSequenceClassification, tiny_config()),
    "tagger": lambda: (lf.LongformerForTokenClassification, tiny_config()),
    "masked LM": lambda: (lf.LongformerForMaskedLM, tiny_config()),
    "encoder": lambda: (lf.LongformerModel, tiny_config()),
    "multiple choice": lambda: (lf.LongformerForMultipleChoice, tiny_config()),
    "LED": lambda: (lf.LEDForConditionalGeneration, lf.LEDConfig(**LED)),
    "ModernBERT": lambda: (lf.ModernBertForSequenceClassification, lf.ModernBertConfig(**MODERN)),
    "character LM": lambda: (lf.CharLM, lf.CharLMConfig(**CHARACTERS, attention_window=4)),
    "two levels": lambda: (lf.LongformerForTokenClassification, tiny_config(pooling_layers=(0,), pooling_window=8)),
}


def adaptation(model, copies=(), **settings):
    task = regression_config()["task"](resolve(regression_config(**settings)))
    task.copied_parameters = lambda: dict(copies)
    return Adaptation(task, model)


def trained_at_random(adapted):
    random, own = np.random.default_rng(0), jax.device_get(named_arrays(adapted.model))
    shapes = {name: adapted.shapes[name].shape for name in adapted.trainable}
    return own | {name: random.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}


def arguments(name):
    if name == "multiple choice":
        return {"input_ids": IDS[None], "global_attention_mask": (IDS == 2)[None].astype(int)}
    if name in ("character LM", "ModernBERT"):
        return {"input_ids": IDS}
    targets = {"decoder_input_ids": IDS[:, :4]} if name == "LED" else {}
    return {"input_ids": IDS, "global_attention_mask": (IDS == 2).astype(int)} | targets


def result(output):
    return output.logits if hasattr(output, "logits") else output.last_hidden_state


@pytest.mark.parametrize("name", slow_except(MODELS, "classifier"))
def test_the_factors_act_and_learn_as_their_product_would(name, full_precision):
    adapted = adaptation(model := randomized(*MODELS[name]()), lora={"rank": 2, "alpha": 3})
    params = trained_at_random(adapted)

    def by_formula(params):
        own = {key: params[key] for key in named_arrays(model)}
        for target in adapted.targets:
            own[f"{target}.kernel"] += 1.5 * params[f"{target}.lora_a"] @ params[f"{target}.lora_b"]
        return with_arrays(model, own)

    def run(build):
        def loss(own):
            return jnp.sin(result(build(jax.tree.map(jnp.asarray, params) | own)(**arguments(name)))).sum()

        return jax.jit(jax.value_and_grad(loss))({key: params[key] for key in adapted.trainable})

    for ours, wanted in zip(*map(jax.tree.leaves, (run(adapted.training_model), run(by_formula))), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-4 * max(1, np.abs(wanted).max()))
    for key, wanted in named_arrays(by_formula(jax.tree.map(jnp.asarray, params))).items():
        np.testing.assert_allclose(merged(params, adapted.scale)[key], wanted, atol=1e-6)


def write_adapter(folder, name, copies=(), **lora):
    """Gives the model that it should stand for."""
    model = randomized(*MODELS[name]())
    (model := with_arrays(model, with_copies(named_arrays(model), dict(copies)))).save_pretrained(folder / "base")
    params = trained_at_random(adapted := adaptation(model, copies, lora={"rank": 2, "alpha": 3} | lora))
    settings, tensors = adapted.as_peft(params, str(folder / "base"))
    (folder / "adapter").mkdir()
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {key: np.ascontiguousarray(x) for key, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "adapter" / "adapter_model.safetensors")
    return with_arrays(model, jax.device_put(with_copies(merged(params, adapted.scale), dict(copies))))


def assert_same_weights(ours, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), named_arrays(ours), named_arrays(wanted))


@pytest.mark.parametrize("name", slow_except(MODELS, "classifier", "ModernBERT"))
def test_an_adapter_opens_here_as_the_merged_model_even_after_a_move(tmp_path, name):
    wanted = write_adapter(tmp_path / "first", name, **{"targets": "value,output"} if name == "ModernBERT" else {})
    assert_same_weights(lf.load_model((tmp_path / "first").rename(tmp_path / "moved") / "adapter"), wanted)


@needs("compare")
@needs("slow")
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("character LM", "two levels")])
def test_an_adapter_opens_in_peft(tmp_path, name, full_precision):
    import peft
    import torch

    layer = "longformer.layers.0.attention"
    copies = (
        {f"{layer}.{x}_global.kernel": f"{layer}.{x}.kernel" for x in ("query", "key")} if name == "masked LM" else {}
    )
    wanted = write_adapter(tmp_path, name, copies, **{"targets": "query,value,output"} if name == "ModernBERT" else {})
    head = {"LED": "Seq2SeqLM", "encoder": "FeatureExtraction"}.get(name) or type(wanted).__name__.partition("For")[2]
    opener = getattr(peft, f"AutoPeftModelFor{head}", peft.AutoPeftModel)
    theirs = opener.from_pretrained(tmp_path / "adapter").eval().requires_grad_(False)
    outputs = theirs(**{key: torch.tensor(x) for key, x in arguments(name).items()})
    np.testing.assert_allclose(result(outputs), result(wanted(**arguments(name))), atol=2e-4)


@needs("compare")
@needs("slow")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Bert", {"use_rslora": True, "bias": "all"}),
        (
            "Roberta",
            {"target_modules": ["key", "word_embeddings"], "rank_pattern": {"key": 3}, "alpha_pattern": {"key": 9}},
        ),
        ("DistilBert", {"target_modules": ["q_lin", "lin1"]}),
    ],
)
def test_pefts_adapter_for_a_short_model_is_made_long_with_its_new_head(tmp_path, kind, settings, full_precision):
    import peft
    import torch
    import transformers

    from tests.conversion.samples import write_with_transformers

    write_with_transformers(tmp_path / "base", kind, "Model")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **settings)).eval()
    for parameter in (x for x in theirs.parameters() if x.requires_grad):
        parameter.detach().normal_(0, 0.2)
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    lf.convert(tmp_path / "adapter", tmp_path / "long")
    wanted = theirs(input_ids=torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(lf.load_model(tmp_path / "long")(IDS).logits, wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "no plain LoRA adapter: its use_dora is True"),
        ({"init_lora_weights": "pissa"}, "its init_lora_weights is 'pissa'"),
        ({"peft_type": "IA3"}, "its peft_type is 'IA3'"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/model"}, "an adapter for /no/such/model, which is not"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(tmp_path, change, message):
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(tmp_path)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | change))
    with pytest.raises(UsageError, match=message):
        lf.load_model(tmp_path)


def test_patterns_match_whole_parts_of_either_name():
    model = nnx.eval_shape(
        lambda: lf.LongformerForTokenClassification(tiny_config(num_hidden_layers=11), rngs=nnx.Rngs(0))
    )
    frozen = adaptation(model, freeze="layers.1, word_embeddings").frozen
    assert frozen == {x for x in named_arrays(model) if x.startswith("longformer.layers.1.") or x.endswith(".word")}
    adapted = adaptation(model, freeze=["encoder.layer.[0-9]"], lora={"rank": 2, "targets": ["query"]})
    factors = [f"longformer.layers.10.attention.query.lora_{x}" for x in "ab"]
    assert adapted.trainable == ["classifier.bias", "classifier.kernel", *factors]
    for settings, message in (
        ({"freeze": "embedding"}, "freeze has 'embedding', which matches nothing. Names are made of .*embeddings"),
        ({"freeze": "*"}, "nothing is left to train"),
        ({"freeze": 3}, "freeze must be patterns"),
        ({"freeze": "layers", "lora": {"rank": 2}}, "no dense layer to adapt"),
        ({"lora": {"rank": 2, "targets": "q_proj"}}, "lora.targets has 'q_proj'"),
        ({"lora": {"alpha": 2}}, "do nothing without a rank"),
        ({"lora": {"rank": 0}}, "lora.rank must be a whole number"),
        ({"lora": {"rank": 10**9}}, "lora.rank is 1000000000, and .* is only 24 x 24"),
    ):
        with pytest.raises(UsageError, match=message):
            adaptation(model, **settings)


@needs("cross-compile")
def test_on_a_card_frozen_matrices_are_bfloat16_and_have_no_optimizer_state():
    state = shipped_step("classification", card_mesh("l4"), lora={"rank": 8})[0].abstract_state()
    trained = {name for name in state.params if "lora_" in name or name.startswith("classifier.")}
    assert state.optimizer["mu"].keys() == trained
    assert {name for name, x in state.params.items() if x.dtype == jnp.bfloat16} == {
        name for name, x in state.params.items() if x.ndim == 2 and name not in trained
    }


def colours(folder, **changes):
    random = np.random.default_rng(0)
    rows = [{"text": text_with(random, [colour]), "label": colour} for colour in COLOURS * 20]
    start = folder / "start" if (folder / "start").exists() else write_model(folder / "start")
    return task_config("classification", start, write_lines(folder / "train.jsonl", rows), **{"mesh.data": 1} | changes)


@needs("slow")
@pytest.mark.parametrize("settings", [{"lora.rank": 4}, {"freeze": "embeddings"}], ids=["LoRA", "freeze"])
def test_a_run_learns_stores_only_that_and_resumes_exactly(tmp_path, settings):
    whole = lf.train(colours(tmp_path, **settings), tmp_path / "whole")
    assert results(tmp_path / "whole")[-1]["eval/accuracy"] == 1
    start = named_arrays(lf.load_model(tmp_path / "start"))
    kept = {x for x in start if x.startswith("embeddings.") or ("lora.rank" in settings and "kernel" not in x)}
    for name, array in named_arrays(whole.longformer).items():
        is_unused = name.startswith(LOCAL) or name.endswith("key_global.bias")
        assert np.array_equal(array, start[name]) == (name in kept or is_unused), name

    run = tmp_path / "run"
    lf.train(colours(tmp_path, max_steps=7, **settings), run)
    with model_folder(str(run)) as folder:
        assert_same_weights(lf.load_model(folder), lf.load_model(run / "model"))
    stored = checkpoints.load_newest(run / "checkpoints", lambda _: {}).metadata["base"]["trained"]
    assert not {f"longformer.{name}" for name in kept} & stored.keys()
    assert not [path for path in (run / "checkpoints").rglob("_METADATA") if "embeddings" in path.read_text()]

    config = colours(tmp_path, **settings)
    shutil.rmtree(tmp_path / "start")
    shutil.copytree(run / "base", tmp_path / "copy")
    whole.save_pretrained(run / "base") if "lora.rank" in settings else (run / "base" / "model.safetensors").unlink()
    with pytest.raises(UsageError, match=r"base (has changed|cannot be read).*restore it"):
        lf.train(config, run)
    shutil.copytree(tmp_path / "copy", run / "base", dirs_exist_ok=True)
    assert_same_weights(lf.train(config, run), whole)
    assert results(run) == results(tmp_path / "whole")
    assert (run / "adapter").exists() == ("lora.rank" in settings)
    if "lora.rank" in settings:
        assert lf.predict(run / "adapter", ["the red of"])[0]["label"] == "red"
        assert_same_weights(lf.load_model(run / "adapter"), whole)


@needs("slow")
def test_sharded_and_in_bfloat16_the_saved_model_keeps_its_float32_weights(tmp_path, monkeypatch):
    own = StageProgram.abstract_state

    def as_on_a_card(self):
        device, self.device = self.device, self.device._replace(kind="NVIDIA L4")
        try:
            return own(self)
        finally:
            self.device = device

    monkeypatch.setattr(StageProgram, "abstract_state", as_on_a_card)
    settings = {"lora.rank": 4, "lora.targets": "value*,intermediate", "mesh.data": 2, "mesh.fsdp": 2, "remat": True}
    config = colours(tmp_path, max_steps=3, **settings)
    program = StageProgram(*started(config), one_device())
    assert program.abstract_state().params["longformer.embeddings.word"].dtype == jnp.bfloat16
    ours, start = (
        named_arrays(lf.train(config, tmp_path / "run").longformer),
        named_arrays(lf.load_model(tmp_path / "start")),
    )
    changed = {name for name, array in ours.items() if not np.array_equal(array, start[name])}
    assert changed == {f"layers.0.{x}.kernel" for x in ("attention.value_global", "intermediate")}


@needs("slow")
def test_a_users_own_module_is_adapted(tmp_path):
    config = resolve(regression_config(lora={"rank": 1}))
    before = named_arrays(StageProgram(config.task(config), split_stages(config)[0], one_device()).new_model())
    after = named_arrays(lf.train(config, tmp_path))
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["layers.0.kernel"]
    assert np.linalg.matrix_rank(after["layers.0.kernel"] - before["layers.0.kernel"], 1e-5) == 1


def test_a_folder_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "base").mkdir()
    with pytest.raises(UsageError, match="has a base but is not a run's folder"):
        lf.train(regression_config(freeze="bias"), tmp_path)


@needs("slow")
@pytest.mark.parametrize("name", ["mlm", "summarization"])
def test_a_short_model_is_made_long_and_adapted(tmp_path, name):
    if name == "mlm":
        write_source(tmp_path / "short")
        (data := tmp_path / "book.txt").write_text(TEXT[:3000], encoding="utf-8")
    else:
        write_bart(tmp_path / "short", max_length=12)
        data = write_lines(tmp_path / "rows.jsonl", [{"text": x * 3, "summary": x} for x in ("the ", "name ", "of ")])
    config = lf.load_config(name)
    config.update(init_from=str(tmp_path / "short"), max_steps=2, lora={"rank": 2}, mesh={"data": 1}, remat=False)
    config.update(data={"path": str(data)}, stages={"length": 32, "batch_size": 2, "learning_rate": 0.01})
    model = lf.train(config, tmp_path / "run")
    assert_same_weights(lf.load_model(tmp_path / "run" / "adapter"), model)
    before, after = named_arrays(lf.load_model(tmp_path / "run" / "base")), named_arrays(model)
    changed = {key for key in after if not np.array_equal(before[key], after[key])}
    assert changed == {key for key in after if key.endswith(".kernel") and "layers." in key}


def test_the_usual_learning_rate_suits_lora_and_the_users_own_stays():
    def rate(name, *flags):
        return resolve(with_overrides(lf.load_config(name), ["--config.lora.rank=8", *flags])).stages.learning_rate

    assert lf.load_config("qa").stages.learning_rate == 3e-5
    assert [rate(name) for name in ("qa", "retrieval", "tagging:tiny")] == [3e-4, 2e-4, 3e-4]
    assert rate("qa", "--config.stages.learning_rate=3e-5") == 3e-5
    config = lf.load_config("qa")
    config.lora.rank = 8
    assert resolve(resolve(config)).stages.learning_rate == 3e-4
    config.stages.learning_rate = 3e-5
    assert resolve(config).stages.learning_rate == 3e-5


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """The last release's, with LoRA, and its config."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "formats" / "2", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())["runs"]["lora"]["config"] | {"dtype": "float32"}


def test_a_stored_run_keeps_its_learning_rate_and_its_metric(stored_run):
    config = resolve(stored_run | {"stages": stored_run["stages"] | {"learning_rate": UsualRate(3e-5)}})
    Workdir(Path("lora")).keep_own_values(config, lf.ClassificationTask)
    assert config.stages.learning_rate == stored_run["stages"]["learning_rate"]
    (task := lf.ClassificationTask(config)).resume(Path("lora/assets"))
    assert task.deciding_metric().name == "accuracy"


def test_a_run_goes_on_without_its_best_and_its_adapter_knows_its_base(stored_run, tmp_path):
    best = lf.load_model("lora/model")
    shutil.rmtree("lora/best")
    assert_same_weights(lf.train(stored_run | {"max_steps": 2}, "lora"), best)
    with model_folder("lora") as folder:
        assert_same_weights(lf.load_model(folder), best)

    shutil.copytree("lora/adapter", tmp_path / "alone")
    shutil.copytree(Path("lora").rename("moved") / "base", "lora/base")  # as another run would leave it
    edit_config(Path("lora/base"), id2label={str(n): f"other {n}" for n in range(best.config.num_labels)})
    assert lf.load_model("moved/adapter").config.label_names == best.config.label_names
    with pytest.raises(UsageError, match=r"lora/base is not the base that .*alone was trained on"):
        lf.load_model(tmp_path / "alone")

    settings = json.loads((tmp_path / "alone" / "adapter_config.json").read_text())
    (tmp_path / "alone" / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": "moved/base"})
    )
    assert_same_weights(lf.load_model(tmp_path / "alone"), best)
    edit_tensors(Path("moved/base"), lambda arrays: {name: 2 * x for name, x in arrays.items()})
    with pytest.raises(UsageError, match="trained on other weights"):
        lf.load_model(tmp_path / "alone")


def test_the_factors_come_back_from_merged_weights():
    adapted = adaptation(
        randomized(*MODELS["tagger"]()), lora={"rank": 30, "targets": "intermediate"}
    )  # more than its narrow side
    params, base = trained_at_random(adapted), jax.device_get(named_arrays(adapted.model))
    whole = jax.device_get(merged(params, adapted.scale))
    again = merged(base | adapted.unmerged(whole, base), adapted.scale)
    assert all(np.allclose(again[name], array, atol=1e-4) for name, array in whole.items())

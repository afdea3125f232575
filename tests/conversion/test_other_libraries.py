"""A folder means here what it means to transformers, sentence-transformers and PEFT."""

import json
import shutil

import numpy as np
import pytest
import scipy

import longformer_jax as lf
from longformer_jax import migrations
from longformer_jax.data.examples import Example
from longformer_jax.tasks.classification import Classifier
from tests.conversion.samples import add_sentence_modules, with_positions, write_bert, write_with_transformers
from tests.data.reading import write
from tests.encoder.samples import edit_config, edit_tensors, small_tokenizer
from tests.needs import needs
from tests.tasks.samples import FILLER, tiny_config, word_tokenizer, write_model

pytestmark = pytest.mark.usefixtures("full_precision")

PAIRS = [("the List", "is a Name"), ("for", "the target")]


def edit(path, **changes):
    write(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


@pytest.mark.parametrize("has_types", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [16, 17])
def test_texts_and_pairs_are_laid_out_as_the_tokenizer_does(length, side, has_types):
    tokenizer, random = word_tokenizer(), np.random.default_rng(0)
    tokenizer.truncation_side = side
    tokenizer.model_input_names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    classifier, sizes = (
        Classifier(tiny_config(), tokenizer, Classifier.SETTINGS(truncate=True)),
        (1, 6, 7, 8, 13, 14, 15, 16, 17, 18, 30, 31),
    )
    for counts in [(a, b) for a in sizes for b in sizes] + [(a,) for a in sizes]:
        texts = [" ".join(random.choice(FILLER, count)) for count in counts]
        pieces = classifier.pieces(Example("", 0, texts[0], pair=[*texts, None][1]), length)
        ours, theirs = (
            classifier.inputs(pieces, length, 0),
            tokenizer(*texts, truncation=True, max_length=length, padding="max_length"),
        )
        assert ours["input_ids"][0].tolist() == theirs["input_ids"], counts
        assert ours.get("token_type_ids", np.zeros((1, length)))[0].tolist() == theirs.get(
            "token_type_ids", [0] * length
        )


def test_a_model_of_an_earlier_release_is_read_as_it_was_trained():
    tokenizer = word_tokenizer()
    tokenizer.truncation_side, tokenizer.model_input_names = "left", ["input_ids"]
    classifier = Classifier(tiny_config(), tokenizer, Classifier.SETTINGS().updated(migrations.task_settings({})))
    batch = classifier.inputs(classifier.pieces(Example("", 0, "red", pair="the " * 20 + "blue"), 16), 16, 0)
    assert "blue" not in tokenizer.decode(batch["input_ids"][0])
    assert batch["token_type_ids"].any()


@needs("compare")
@pytest.mark.parametrize(
    "case", ["saved", *(pytest.param(x, marks=needs("slow")) for x in ("Tanh", "old key", "prompt", "three labels"))]
)
def test_a_cross_encoder_gives_its_own_scores_before_and_after_converting(case, tmp_path):
    import torch
    from sentence_transformers import CrossEncoder

    labels = {n: f"LABEL_{n}" for n in range(3 if case == "three labels" else 1)}
    write_with_transformers(tmp_path / "plain", "Bert", "ForSequenceClassification", id2label=labels)
    options = {"prompts": {"query": "a "}, "default_prompt_name": "query"} if case == "prompt" else {}
    options |= {"Tanh": {"activation_fn": torch.nn.Tanh()}, "three labels": {"activation_fn": torch.nn.Sigmoid()}}.get(
        case, {}
    )
    if case == "old key":
        edit_config(
            shutil.copytree(tmp_path / "plain", tmp_path / "source"),
            sbert_ce_default_activation_function="torch.nn.modules.activation.Sigmoid",
        )
    else:
        CrossEncoder(str(tmp_path / "plain"), **options).save(str(tmp_path / "source"))
    if case == "prompt":
        edit(tmp_path / "source" / "sentence_bert_config.json", do_lower_case=True)
    wanted = CrossEncoder(str(tmp_path / "source")).predict(PAIRS)
    assert "the activation" in lf.convert(tmp_path / "source", tmp_path / "long", max_length=64, window=64)
    for name in ("source", "long"):
        ours = [
            x["value"] if "value" in x else [*x["probabilities"].values()] for x in lf.predict(tmp_path / name, PAIRS)
        ]
        np.testing.assert_allclose(ours, wanted, atol=1e-4)
    np.testing.assert_allclose(
        CrossEncoder(str(tmp_path / "long"), trust_remote_code=True).predict(PAIRS), wanted, atol=1e-4
    )


def test_a_rerankers_value_follows_what_its_folder_declares(tmp_path):
    folder = write_model(tmp_path, lf.LongformerForSequenceClassification, num_labels=1)
    logit = lf.predict(folder, [("red", "the red")])[0]["value"]
    edit_config(folder, sentence_transformers={"activation_fn": "torch.nn.modules.activation.Sigmoid"})
    assert lf.predict(folder, [("red", "the red")])[0]["value"] == pytest.approx(scipy.special.expit(logit))
    edit_config(folder, sentence_transformers={"activation_fn": "mine.Sigmoid"})
    with pytest.raises(ValueError, match=r"the activation mine\.Sigmoid"):
        lf.predict(folder, [("red", "the red")])


@pytest.mark.parametrize(
    "setting",
    [
        {"query_length": 8},
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        {"tokenizer_args": {"do_lower_case": True}},
        {"transformer_task": "fill-mask"},
        {"modality_config": {"message": {"method": "forward", "method_output_name": "last_hidden_state"}}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_we_do_not_follow_is_refused(setting, tmp_path):
    source = add_sentence_modules(write_bert(tmp_path / "source", "Model"), {})
    edit(source / "sentence_bert_config.json", **setting)
    with pytest.raises(ValueError, match=f"has the setting {next(iter(setting))}=.*--encoder_only"):
        lf.convert(source, tmp_path / "long")


def test_a_long_embedder_cuts_where_its_folder_says_under_an_older_name_too(tmp_path):
    folder = add_sentence_modules(write_model(tmp_path), {})
    (folder / "sentence_bert_config.json").rename(folder / "sentence_xlm-roberta_config.json")
    whole, cut, shorter = lf.embed(folder, ["the " * 18 + "red blue", "the " * 18, "the " * 17], truncate=True)
    np.testing.assert_allclose(whole, cut, atol=1e-5)
    assert np.abs(whole - shorter).max() > 1e-3


@pytest.mark.usefixtures("unchecked_conversion")
def test_an_embedder_gets_a_narrow_window_and_a_bare_encoder_does_not(tmp_path):
    source, _ = with_positions(tmp_path, "Model", 300)
    assert lf.load_model(source).config.attention_window == 512
    assert lf.load_model(add_sentence_modules(source, {})).config.attention_window == 128


@needs("compare")
@pytest.mark.parametrize(
    "case",
    [
        "old names",
        *(pytest.param(x, marks=needs("slow")) for x in ("added", "trainable", "with config", "with weights")),
    ],
)
def test_an_adapter_gives_what_peft_does(case, tmp_path):
    import peft
    import torch
    import transformers

    write_with_transformers(
        tmp_path / "base", "Bert", "ForSequenceClassification" if case == "with weights" else "Model"
    )
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "base", id2label=dict(enumerate("abc"))
    )
    tokenizer, settings = small_tokenizer("bert"), {"bias": "all", "modules_to_save": ["pooler"]}
    if case in ("added", "trainable"):
        tokenizer.add_tokens(["<new>"])
        base.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(tmp_path / "adapter")
        settings = (
            {"trainable_token_indices": [len(tokenizer) - 1, 7]}
            if case == "trainable"
            else {"target_modules": ["key", "word_embeddings"]}
        )
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2, **settings)).eval()
    for parameter in (x for x in theirs.parameters() if x.requires_grad):
        parameter.detach().normal_(0, 0.2)
    theirs.save_pretrained(tmp_path / "adapter")
    if case == "old names":
        names = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
        edit_tensors(
            tmp_path / "base",
            lambda x: {
                f"bert.{k.rsplit('.', 2)[0]}.{names[t]}"
                if (t := ".".join(k.split(".")[-2:])) in names
                else f"bert.{k}": y
                for k, y in x.items()
            },
        )
    elif case == "with config":
        base.config.save_pretrained(tmp_path / "adapter")
    elif case == "with weights":
        shutil.copytree(tmp_path / "base", tmp_path / "adapter", dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "base")
    wanted = torch.softmax(theirs(**tokenizer("the <new> list", return_tensors="pt")).logits[0], 0).detach()
    (ours,) = lf.predict(tmp_path / "adapter", ["the <new> list"])
    np.testing.assert_allclose([*ours["probabilities"].values()], wanted, atol=1e-4)
    assert case != "with config" or list(ours["probabilities"]) == list("abc")

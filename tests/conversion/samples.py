"""Small fine-tuned short models: written by hand as a BERT, or by transformers as any type."""

import json

import numpy as np
import safetensors.numpy
import transformers

import longformer_jax as lf
from tests.encoder.samples import (
    SIZES,
    SOURCE_LENGTH,
    call,
    edit_tensors,
    small_tokenizer,
    write_source,
)

TAGS = ("O", "B-X", "I-X")


def write_bert(folder, head="ForSequenceClassification", labels=TAGS, **config):
    name = "qa_outputs" if head == "ForQuestionAnswering" else "classifier"
    count = {"ForQuestionAnswering": 2, "ForMultipleChoice": 1}.get(head, len(labels))
    random = np.random.default_rng(2)
    own = {f"{name}.weight": random.normal(0, 0.5, (count, 24)), f"{name}.bias": random.normal(0, 0.1, count)}
    own = {} if head == "Model" else {key: x.astype(np.float32) for key, x in own.items()}
    write_source(folder, "bert", **{"architectures": [f"Bert{head}"], "id2label": dict(enumerate(labels))} | config)
    edit_tensors(folder, lambda arrays: {key: x for key, x in arrays.items() if key.startswith("bert.")} | own)
    return folder


def with_positions(folder, head, count):
    """A BERT with so many position rows, and those rows."""
    rows = np.random.default_rng(4).normal(0, 1, (count, 24)).astype(np.float32)
    write_bert(folder, head, max_position_embeddings=count)
    edit_tensors(folder, lambda arrays: arrays | {"bert.embeddings.position_embeddings.weight": rows})
    return folder, rows


def add_sentence_modules(folder, pooling, *later, **settings):
    kinds = ["Transformer", "Pooling", *later]
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds) if number)]
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    files = {"modules.json": listed, "1_Pooling/config.json": {"word_embedding_dimension": 24, **pooling}}
    files |= {"config_sentence_transformers.json": settings, "sentence_bert_config.json": {"max_seq_length": 20}}
    if "Dense" in later:
        activation = "torch.nn.modules.activation.Tanh"
        files["2_Dense/config.json"] = {"in_features": 24, "out_features": 5, "activation_function": activation}
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    if "Dense" in later:
        weight = np.random.default_rng(3).normal(0, 0.2, (5, 24)).astype(np.float32)
        arrays = {"linear.weight": weight, "linear.bias": np.full(5, 0.1, np.float32)}
        safetensors.numpy.save_file(arrays, folder / "2_Dense" / "model.safetensors")
    return folder


def write_with_transformers(folder, kind, head, length=SOURCE_LENGTH, **fields):
    """Gives the model, in float64."""
    import torch
    import transformers

    tokenizer = small_tokenizer("roberta" if kind in ("Roberta", "MPNet") else "bert")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{own}_token_id") for name, own in _SPECIAL.items()}
    sizes = SIZES | {"max_position_embeddings": length + 2 * (kind in ("Roberta", "MPNet"))}
    if kind == "DistilBert":
        sizes["hidden_dim"] = sizes.pop("intermediate_size")
    labels = {"id2label": dict(enumerate(TAGS))} if head.endswith("Classification") else {}
    config = getattr(transformers, f"{kind}Config")(vocab_size=len(tokenizer), **ids | sizes | labels | fields)
    model = getattr(transformers, kind + head)(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.normal_(float(name.lower().endswith("norm.weight")), 1.0 if "attention_bias" in name else 0.3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.double(), tokenizer


def results(output):
    """A head's logits, or else the last hidden states."""
    names = ("start_logits", "end_logits", "logits", "last_hidden_state")
    return np.stack([np.asarray(getattr(output, name)) for name in names if hasattr(output, name)])


def in_torch(model, inputs):
    import torch

    return results(model(**{name: torch.tensor(np.asarray(x)) for name, x in inputs.items()}))


_SPECIAL = {"pad": "pad", "bos": "cls", "eos": "sep", "cls": "cls", "sep": "sep"}


def assert_transformers_agrees(source, output, long_text, tolerance):
    """With the source model on short input, and with us on long input."""
    import torch

    def run(model, inputs):
        # In float32, torch's own logits for roberta-base are up to 1.2e-3 from these on some processors.
        with torch.no_grad():
            return model.double()(**{name: torch.tensor(x) for name, x in inputs.items()}).logits.float().numpy()

    model = lf.LongformerForMaskedLM.from_pretrained(output)
    old, new = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (source, output))
    pair = ([long_text[:900]], [long_text[900:1800]])
    options = {"truncation": True, "max_length": min(model.config.per_layer("attention_window")) // 2 + 1}
    short = dict(new(*pair, **options, return_tensors="np"))
    np.testing.assert_equal(short, dict(old(*pair, **options, return_tensors="np")))
    expected = run(transformers.AutoModelForMaskedLM.from_pretrained(source), short)
    np.testing.assert_allclose(call(model, **short).logits, expected, atol=tolerance)

    peer, report = transformers.AutoModelForMaskedLM.from_pretrained(output, output_loading_info=True)
    assert type(peer) is transformers.LongformerForMaskedLM
    assert not report["missing_keys"]
    long = dict(new([long_text], truncation=True, return_tensors="np"))
    assert long["input_ids"].shape[1] == model.config.max_length
    long["global_attention_mask"] = np.isin(np.arange(model.config.max_length), (0, 30))[None].astype(int)
    np.testing.assert_allclose(call(model, **long, max_global_tokens=2).logits, run(peer, long), atol=tolerance)

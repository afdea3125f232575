"""Small encoders, and small short models laid out as the real ones are."""

import functools
import json
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx

import longformer_jax as lf
from longformer_jax.models.pretrained import named_arrays, with_arrays

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
TEXT = "\n".join(topics[name] for name in ("assignment", "for", "while", "try", "with"))
SOURCE_LENGTH = 20


def small_config(**fields):
    defaults = {"vocab_size": 50, "attention_window": (4, 8), "max_position_embeddings": 66, "type_vocab_size": 2}
    return lf.LongformerConfig(**SIZES | defaults | fields)


def randomized(kind, config, *arguments, **options):
    """Its weights are large and all random, so that every term shows in the output."""
    model = nnx.eval_shape(lambda: kind(config, *arguments, rngs=nnx.Rngs(0), **options))
    random = np.random.default_rng(0)
    arrays = {name: random.normal("scale" in name, 0.3, x.shape) for name, x in named_arrays(model).items()}
    return with_arrays(model, {name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()})


def call(model, **inputs):
    """One compilation is quicker than an eager call's hundreds."""
    static = {name: inputs.pop(name) for name in list(inputs) if name.startswith(("output_", "max_"))}
    return jax.jit(lambda model, inputs: model(**inputs, **static))(model, inputs)


def weights(model):
    return {name: np.asarray(array) for name, array in named_arrays(model).items()}


def edit_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: x for key, x in config.items() if x is not None}))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path, metadata={"format": "pt"})


@functools.cache
def _vocabulary(family):
    if family == "roberta":
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(
            [TEXT], 400, show_progress=False, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        )
    elif family == "bert":
        trained = tokenizers.BertWordPieceTokenizer(lowercase=False)
        trained.train_from_iterator([TEXT], 300, show_progress=False)
    else:
        pieces = sorted({*TEXT.replace(" ", "▁"), *(f"▁{word}" for word in TEXT.split()[:200])} - {"\n"})
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        if family == "camembert":
            special = ["<s>NOTUSED", "<pad>", "</s>NOTUSED", "<unk>", "<unk>NOTUSED", "<s>", "</s>"]
        return {"vocab": [(x, 0.0) for x in special] + [(x, -5.0) for x in pieces] + [("<mask>", 0.0)]}
    model = json.loads(trained.to_str())["model"]
    return {"vocab": model["vocab"], **({"merges": list(map(tuple, model["merges"]))} if "merges" in model else {})}


def small_tokenizer(family="roberta"):
    import transformers

    name = {"roberta": "Roberta", "bert": "Bert", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"}[family]
    options = {"do_lower_case": False} if family == "bert" else {}
    return getattr(transformers, f"{name}Tokenizer")(**_vocabulary(family), **options, model_max_length=SOURCE_LENGTH)


def write_source(folder, family="roberta", **config):
    tokenizer = small_tokenizer(family)
    tokenizer.save_pretrained(folder)
    bert, size, wide, vocabulary = family == "bert", 24, 40, len(tokenizer)
    rows, types = (SOURCE_LENGTH, 2) if bert else (SOURCE_LENGTH + 2, 1)
    settings = {"vocab_size": vocabulary, "max_position_embeddings": rows, "type_vocab_size": types}
    settings |= {"pad_token_id": tokenizer.pad_token_id, "layer_norm_eps": 0.01}
    if not bert:
        settings |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    (folder / "config.json").write_text(json.dumps({"model_type": family, **SIZES, **settings, **config}))

    prefix, head = ("bert", "cls.predictions") if bert else ("roberta", "lm_head")
    tables = {"word": vocabulary, "position": rows, "token_type": types}
    shapes = {f"{prefix}.embeddings.{name}_embeddings.weight": (count, size) for name, count in tables.items()}
    shapes[f"{head}.bias"] = (vocabulary,)
    linears = {f"{head}.transform.dense" if bert else f"{head}.dense": (size, size)}
    norms = [f"{prefix}.embeddings.LayerNorm", f"{head}.transform.LayerNorm" if bert else f"{head}.layer_norm"]
    for layer in (f"{prefix}.encoder.layer.{number}" for number in range(2)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            linears[f"{layer}.attention.{name}"] = (size, size)
        linears |= {f"{layer}.intermediate.dense": (wide, size), f"{layer}.output.dense": (size, wide)}
        norms += [f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm"]
    if bert:
        linears |= {"bert.pooler.dense": (size, size), "cls.seq_relationship": (2, size)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {
        f"{name}.{part}": (size,) for name in norms for part in (("gamma", "beta") if bert else ("weight", "bias"))
    }
    random = np.random.default_rng(1)
    arrays = {
        name: random.normal(name.endswith(("gamma", "orm.weight")), 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    arrays[f"{prefix}.embeddings.position_ids"] = np.arange(rows)[None]
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


MODERN = {"vocab_size": 20, "pad_token_id": 0, "hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 16}


LENGTH = 37  # no multiple of a window
REAL = np.arange(LENGTH) < np.array([[37], [30], [9]])
RANDOM = np.random.default_rng(0)

INPUTS = {
    "input_ids": np.where(REAL, RANDOM.integers(3, 50, REAL.shape), 1),
    "attention_mask": REAL.astype(int),
    "token_type_ids": RANDOM.integers(0, 2, REAL.shape),
    "global_attention_mask": np.array([np.isin(np.arange(LENGTH), row) for row in ([0, 7, 36], [], [2])], int),
}


def theirs(model, folder):
    import transformers

    model.save_pretrained(folder)
    peer, report = getattr(transformers, type(model).__name__).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return peer.eval()


def tensors(inputs):
    import torch

    return {name: torch.tensor(array) for name, array in inputs.items()}

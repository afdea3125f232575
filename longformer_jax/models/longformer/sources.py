"""The short encoders that a Longformer is made from: their configs, tensor names and heads, as a Longformer's."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.files import Json
from longformer_jax.models.longformer.config import LongformerConfig
from longformer_jax.models.longformer.names import NAMES
from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.names import Rules
from longformer_jax.weights.tokenizer import Tokenizer

TOKEN_TYPES = "embeddings.token_type_embeddings.weight"
MPNET_BIAS = "encoder.relative_attention_bias.weight"

_LAYER = ".attention.self."


@dataclasses.dataclass(frozen=True)
class SourceType:
    """What tells one kind of short model from RoBERTa.

    Attributes:
        classes: How the names of transformers' classes for it start.
        counts_from_zero: Whether its table of positions has no reserved rows.
        pools: Whether its sequence classifier is the pooler and one dense layer.
        activation: Of that classifier, and of the pooler.
        spellings: From its tensor names to those of a BERT or a Longformer.
        keys: For the fields of a Longformer's config, its own keys where they differ.
        defaults: What a key that its config.json leaves out means, where that is not as for BERT.
    """

    classes: str
    counts_from_zero: bool = False
    pools: bool = False
    activation: str = "tanh"
    spellings: Rules = ()
    keys: Json = dataclasses.field(default_factory=dict)
    defaults: Json = dataclasses.field(default_factory=dict)


SOURCE_TYPES = {
    "roberta": SourceType("Roberta", defaults={"vocab_size": 50265}),
    "xlm-roberta": SourceType("XLMRoberta"),
    "camembert": SourceType("Camembert"),
    "bert": SourceType("Bert", counts_from_zero=True, pools=True),
    "distilbert": SourceType(
        "DistilBert",
        counts_from_zero=True,
        pools=True,
        activation="relu",
        spellings=(
            (r"^(distilbert\.)?transformer\.", "encoder."),
            (r"^distilbert\.", ""),
            *((rf"\.attention\.{name[0]}_lin\.", f"{_LAYER}{name}.") for name in ("query", "key", "value")),
            (r"\.out_lin\.", ".output.dense."),
            (r"\.sa_layer_norm\.", ".attention.output.LayerNorm."),
            (r"\.ffn\.lin1\.", ".intermediate.dense."),
            (r"\.ffn\.lin2\.", ".output.dense."),
            (r"\.output_layer_norm\.", ".output.LayerNorm."),
            (r"^pre_classifier\.", "pooler.dense."),
            (r"^vocab_transform\.", "lm_head.dense."),
            (r"^vocab_layer_norm\.", "lm_head.layer_norm."),
            (r"^vocab_projector\.", "lm_head.decoder."),
        ),
        keys={
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "hidden_act": "activation",
            "hidden_dropout_prob": "dropout",
            "attention_probs_dropout_prob": "attention_dropout",
        },
        defaults={"num_hidden_layers": 6},
    ),
    "electra": SourceType(
        "Electra",
        counts_from_zero=True,
        activation="gelu",
        spellings=(
            (r"^electra\.", ""),
            (r"^embeddings_project\.", "embeddings.projection."),
            (r"^sequence_summary\.summary\.", "pooler.dense."),
            (r"^generator_predictions\.LayerNorm\.", "lm_head.layer_norm."),
            (r"^generator_predictions\.", "lm_head."),
            (r"^generator_lm_head\.", "lm_head.decoder."),
        ),
        defaults={"embedding_size": 128, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024},
    ),
    "mpnet": SourceType(
        "MPNet",
        spellings=(
            (r"^mpnet\.", ""),
            *((rf"\.attention\.attn\.{name[0]}\.", f"{_LAYER}{name}.") for name in ("query", "key", "value")),
            (r"\.attention\.attn\.o\.", ".attention.output.dense."),
            (r"\.attention\.LayerNorm\.", ".attention.output.LayerNorm."),
        ),
        defaults={"vocab_size": 30527, "relative_attention_num_buckets": 32},
    ),
}
LONG = SourceType("(Roberta|XLMRoberta|Camembert|Longformer)")  # the authors' code kept RoBERTa's names


class Recipe(NamedTuple):
    """How a short model with this head is made long. A head that is tuned on short text is harmed by the rows past it.

    Attributes:
        layers: The head's dense layers.
        window: With `inner` positions, in place of the usual one.
        first_row: Of those that are repeated. None leaves a sixteenth of them for a question.
        global_tokens: With "none", a masked LM is the paper's, and so a stock Longformer.
    """

    layers: tuple[str, ...] = ()
    window: int | None = None
    positions: str = "inner"
    first_row: int | None = None
    global_tokens: str = "special"


# By the end of the class's name. benchmarks/README.md has the figures.
RECIPES = {
    "Model": Recipe(),
    "ForMaskedLM": Recipe(positions="copy", global_tokens="none"),
    "ForSequenceClassification": Recipe(("classifier.dense", "classifier.out_proj")),
    "ForTokenClassification": Recipe(("classifier",), window=256, first_row=1),
    "ForQuestionAnswering": Recipe(("qa_outputs",), window=384),
    "ForMultipleChoice": Recipe(("pooler.dense", "classifier")),
}
EMBEDDER = Recipe(window=128)  # a wider one blurs the passages, and finds less with one vector too


def as_longformer(stored: Json, tokenizer: Tokenizer | None) -> LongformerConfig:
    """A short model's config as a Longformer's of the same length. Its length does not depend on the tokenizer."""
    name, kind = stored["model_type"], SOURCE_TYPES[stored["model_type"]]
    if (positions := stored.get("position_embedding_type") or "absolute") != "absolute":
        raise UsageError(f"The model has {positions!r} positions. Only a learned table of positions can be extended.")
    first, separator, padding = (getattr(tokenizer, f"{name}_token_id", None) for name in ("cls", "sep", "pad"))
    fields = {"bos_token_id": first, "eos_token_id": separator, **kind.defaults}
    fields |= {key: value for key, value in stored.items() if value is not None}
    fields |= {ours: fields[own] for ours, own in kind.keys.items() if own in fields} | {"sep_token_id": separator}
    if kind.counts_from_zero:
        # BERT never reads its pad_token_id, so it may be wrong. A Longformer skips that token when it counts positions.
        pad = fields.get("pad_token_id", 0) if padding is None else padding
        fields |= {"pad_token_id": pad, "max_position_embeddings": fields.get("max_position_embeddings", 512) + pad + 1}
    own: dict[str, object] = {}
    if name == "distilbert":
        own = {"layer_norm_eps": 1e-12, "type_vocab_size": 2}  # its tokenizer may give token types all the same
    elif name == "electra" and fields["embedding_size"] != fields["hidden_size"]:
        own = {"embedding_size": fields["embedding_size"]}
    elif name == "mpnet":
        own = {"relative_attention_num_buckets": fields["relative_attention_num_buckets"], "pad_token_id": 1}
    return LongformerConfig.from_dict(fields | {"model_type": "longformer"}, **own)


def canonical_arrays(kind: SourceType, config: LongformerConfig, stored: Arrays) -> Arrays:
    """With zeros for the token types of a model that has none."""
    names = dataclasses.replace(NAMES, spellings=(*kind.spellings, *NAMES.spellings))
    arrays = names.canonical(stored, config.tie_word_embeddings)
    if kind.classes in ("DistilBert", "MPNet"):
        arrays[TOKEN_TYPES] = np.zeros((config.type_vocab_size, config.hidden_size), np.float32)
    return arrays


def head_named(kind: SourceType, stored: Json) -> str:
    """The end of the name of the model's class, if we have that head.

    Only transformers' own classes count. Another may compute anything from tensors of the same names.
    """
    named = (re.fullmatch(rf"(?:TF|Flax)?{kind.classes}(For\w+)", x) for x in stored.get("architectures") or ())
    head = next((match[match.lastindex or 0] for match in named if match), "")
    return head if RECIPES.get(head, Recipe()).layers else ""


def task_head(kind: SourceType, stored: Json, arrays: Arrays) -> tuple[str, Arrays] | None:
    """That name, and the head's tensors as a Longformer's."""
    if not (head := head_named(kind, stored)):
        return None
    if head == "ForMultipleChoice" and kind.classes == "Electra":
        summary = (stored.get("summary_type", "first"), stored.get("summary_activation", "gelu"))
        if summary != ("first", "gelu"):
            return None
    layers = RECIPES[head].layers
    sources = RECIPES["ForMultipleChoice"].layers if kind.pools and head == "ForSequenceClassification" else layers
    names = {f"{x}.{part}": f"{y}.{part}" for x, y in zip(layers, sources, strict=True) for part in ("weight", "bias")}
    if not set(names.values()) <= arrays.keys():
        return None
    return head, {name: arrays.pop(own) for name, own in names.items()}

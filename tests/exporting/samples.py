"""A small model for each thing that stock transformers cannot express, and input for it."""

import numpy as np

import longformer_jax as lf
from longformer_jax.layers.plan import Restarts
from tests.encoder.samples import SIZES, randomized
from tests.tasks.samples import WORDS, text_with, tiny_config, word_tokenizer

LONGEST = 300
CONVERTED = {
    "global_tokens": "special",
    "dense_length": 40,
    "source_max_length": 30,
    "moved_positions": 10,
    "restarts": Restarts(2, 29, ((5, 6), (7,)), (8,)),
}
POOLED = {"pooling_layers": (0, 1), "pooling_window": 24, "pooling_kernel": 5, "pooling_stride": 3}
SCORES = {"attn_logit_softcapping": 1.5, "attention_sinks": True}
LINEAR = {"attention_window": 12, "local_attention": 5, "global_attn_every_n_layers": 2}

MODELS = {
    "tagger": ("LongformerForTokenClassification", CONVERTED),
    "DistilBERT's reranker": ("LongformerForSequenceClassification", CONVERTED | {"classifier_activation": "relu"}),
    "ELECTRA's answerer": ("LongformerForQuestionAnswering", CONVERTED | {"embedding_size": 10}),
    "MPNet": ("LongformerModel", CONVERTED | {"relative_attention_num_buckets": 32}),
    "dilated choices": (
        "LongformerForMultipleChoice",
        {"global_tokens": "special", "attention_dilation": (2, (3, 1, 3))},
    ),
    "cap and sinks": ("LongformerForMaskedLM", CONVERTED | SCORES | {"attention_dilation": (1, (2, 1, 1))}),
    "rotary pools": (
        "LongformerModel",
        POOLED | SCORES | {"position_embedding_type": "rotary", "global_tokens": "first"},
    ),
    "max pools": ("LongformerForMaskedLM", POOLED | {"pooling_method": "max", "tie_word_embeddings": False}),
    "mean pools": ("LongformerModel", POOLED | {"pooling_method": "mean", "pooling_shares_weights": True}),
    "mixed pools": (
        "LongformerForSequenceClassification",
        POOLED | {"pooling_method": "mean_ldconv", "pooling_mix": True},
    ),
    "ModernBERT": ("ModernBertModel", LINEAR),
    "ModernBERT's LM": ("ModernBertForMaskedLM", LINEAR | {"norm_bias": True, "attention_bias": True}),
    "ModernBERT's reranker": ("ModernBertForSequenceClassification", LINEAR | {"classifier_pooling": "mean"}),
    "ModernBERT's tagger": ("ModernBertForTokenClassification", LINEAR | {"global_tokens": "none"}),
    "ModernBERT's answerer": ("ModernBertForQuestionAnswering", LINEAR),
    "ModernBERT's choices": ("ModernBertForMultipleChoice", LINEAR),
}


def write(folder, kind, fields):
    if kind.startswith("Longformer"):
        sizes = {"num_hidden_layers": 2, "attention_window": (4, 10), "max_position_embeddings": LONGEST + 1}
        config = tiny_config(**sizes | fields)
    else:
        special = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
        config = lf.ModernBertConfig(
            **SIZES | special | fields, vocab_size=len(WORDS) + 5, max_position_embeddings=LONGEST
        )
    model, tokenizer = randomized(getattr(lf, kind), config), word_tokenizer()
    model.save_pretrained(folder)
    tokenizer.model_max_length = LONGEST
    tokenizer.save_pretrained(folder)
    return model


def texts(*lengths):
    return [text_with(np.random.default_rng(length), ["red"], length - 1, length) for length in lengths]


def encoded(kind, side="right", lengths=(200, 33, 3, 70)):
    """Texts with and without full attention. For a head that reads pairs, either may be the shorter."""
    pairs = [texts(*(70, 2, 9, 5)[: len(lengths)])] * any(x in kind for x in ("Sequence", "Question", "Choice"))
    inputs = word_tokenizer()(*pairs, texts(*lengths), padding=True, padding_side=side, return_tensors="np")
    return {name: x.reshape(-1, 2, x.shape[1]) if "Choice" in kind else x for name, x in inputs.items()}

"""The converter's check at length: the long model on one real text, against its source on overlapping pieces.

The text is from President Kennedy's speech at Rice University on 12 September 1962, which is in the public domain.
"""

import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy

from longformer_jax.devices import cards
from longformer_jax.models.families import Family
from longformer_jax.models.pretrained import Checkpoint, Pretrained, assemble
from longformer_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_QUESTION = "Whom did the Atlas launch?"
_MOST_TOKENS, _MASK_EVERY, _LONGEST_ANSWER = 1536, 7, 30
_LEAST_COSINE = 0.8  # a model that has fallen apart is far below, and a sound one above


def agreement_at_length(
    family: Family, long: Checkpoint, source: Checkpoint, source_length: int, tokenizer: Tokenizer
) -> list[str]:
    """Lines for the report. `source` computes what the source does, on up to `source_length` tokens."""
    head = family.head_of({"architectures": long.architectures})
    head = "encoder" if head == "multiple_choice" else head
    sample = tokenizer(*[_QUESTION] * (head == "question_answering"), "a", return_token_type_ids=True, verbose=False)
    owners = sample.sequence_ids() if tokenizer.is_fast else [None]
    if not (own := [at for at, owner in enumerate(owners) if owner == (head == "question_answering")]):
        return []
    first, after = own[0], own[-1] + 1
    frame = len(owners) - len(own)
    text = " ".join(Path(__file__).with_name("speech.txt").read_text(encoding="utf-8").split())
    ids = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    ids = truth = ids[: max(0, min(_MOST_TOKENS, long.config.max_length) - frame)]
    if (room := min(source_length - frame, len(ids))) < 2:
        return []
    if head == "masked_lm":
        ids = np.where(np.arange(len(ids)) % _MASK_EVERY, ids, tokenizer.mask_token_id)

    def run(checkpoint: Checkpoint, texts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each text's last hidden states and logits."""
        arrays = {name: x for name, x in checkpoint.arrays.items() if not name.startswith("pooler.")}
        kind, options = family.classes[head], {"add_pooling_layer": False} if head == "encoder" else {}
        arrays = {name: x for name, x in arrays.items() if not (options and kind.NAMES.is_head(name))}
        model = assemble(kind, checkpoint._replace(arrays=arrays), "The model", implementation="chunked", **options)
        types = np.minimum(sample["token_type_ids"], long.config.type_vocab_size - 1)
        types = np.r_[types[:first], np.full(len(texts[0]), types[first]), types[after:]]
        rows = (np.r_[sample["input_ids"][:first], x, sample["input_ids"][after:]] for x in texts)
        needs_question = head == "question_answering" and checkpoint.config.global_tokens == "none"
        given = types[None], np.arange(first)[None] if needs_question else None
        hidden, logits = map(np.stack, zip(*(_outputs(model, row[None], *given) for row in rows), strict=True))
        inside = slice(first, first + len(texts[0]))
        return hidden[:, inside], logits[:, inside] if logits.ndim == 3 else logits

    starts = np.unique(np.r_[: len(ids) - room : room * 3 // 4, len(ids) - room])
    # Each token is taken from the piece in which it is nearest to the middle.
    piece = np.abs(np.arange(len(ids))[:, None] - (starts + (room - 1) / 2)).argmin(axis=1)
    chosen = piece, np.arange(len(ids)) - starts[piece]
    (hidden,), (logits,) = run(long, [ids])
    their_hidden, their_logits = run(source, [ids[start : start + room] for start in starts])
    their_hidden = their_hidden[chosen]
    their_logits = their_logits[chosen] if their_logits.ndim == 3 else their_logits.mean(axis=0)

    cosine = _cosine(hidden, their_hidden).mean()
    if head == "token_classification":
        ours, theirs = logits.argmax(axis=1), their_logits.argmax(axis=1)
        tagged = [tags != np.bincount(theirs).argmax() for tags in (ours, theirs)]
        f1 = 2 * (tagged[1] & (ours == theirs)).sum() / max(1, np.sum(tagged))
        result = f"Its tags have an F1 of {f1:.2f} against the source's, which marks {tagged[1].sum()} tokens."
    elif head == "masked_lm":
        labels = np.arange(len(logits[::_MASK_EVERY])), truth[::_MASK_EVERY]
        bits = [
            -scipy.special.log_softmax(x[::_MASK_EVERY], 1)[labels].mean() / np.log(2) for x in (logits, their_logits)
        ]
        result = "It needs {:.2f} bits for a masked token, and the source {:.2f}.".format(*bits)
    elif head == "question_answering":
        answers = (str(tokenizer.decode(ids[_best_span(x)])).strip() for x in (logits, their_logits))
        result = "Asked {!r}, it says {!r}, and the source {!r}.".format(_QUESTION, *answers)
    elif head == "sequence_classification":
        shown = ([round(float(x), 2) for x in own[:9]] for own in (logits, their_logits))
        result = "Its logits are {}, and the mean of the source's is {}.".format(*shown)
    else:
        result = f"The text's mean vector has a cosine of {_cosine(hidden.mean(0), their_hidden.mean(0)):.3f}."
    if cosine < _LEAST_COSINE:
        logger.warning("On long text the model strays far from its source. Train it before use, or widen the window.")
    how = "read whole" if len(starts) == 1 else f"on {len(starts)} overlapping pieces"
    return [
        f"At length: on {len(ids) + frame:,} tokens of English, a token's last hidden state has a mean cosine of "
        f"{cosine:.3f} to the source's {how}. {result}"
    ]


@cards.jit
def _outputs(model: Pretrained, ids: np.ndarray, types: np.ndarray, places: np.ndarray | None) -> tuple[Any, Any]:
    out = model(ids, token_type_ids=types, global_indices=places, output_hidden_states=True)
    hidden = out.hidden_states[-1]
    if hasattr(out, "start_logits"):
        return hidden[0], jnp.stack([out.start_logits[0], out.end_logits[0]], axis=1)
    return hidden[0], getattr(out, "logits", hidden)[0]


def _cosine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(axis=-1) / np.linalg.norm(first, axis=-1) / np.linalg.norm(second, axis=-1)


def _best_span(logits: np.ndarray) -> slice:
    extra = np.arange(len(logits)) - np.arange(len(logits))[:, None]
    scores = np.where((extra >= 0) & (extra < _LONGEST_ANSWER), logits[:, :1] + logits[:, 1], -np.inf)
    start, end = np.unravel_index(scores.argmax(), scores.shape)
    return slice(start, end + 1)

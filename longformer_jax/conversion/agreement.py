"""The converter's check at length: the long model on one real text, against its source on overlapping pieces.

The text is from President Kennedy's speech at Rice University on 12 September 1962, which is in the public domain. A
head has stopped working if the source clearly does its job on that text, and the long model clearly does not.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from longformer_jax.devices import cards
from longformer_jax.models.families import Family
from longformer_jax.models.pretrained import Checkpoint, Pretrained, assemble
from longformer_jax.weights.tokenizer import Tokenizer

SPEECH = Path(__file__).with_name("speech.txt")

# Each with a word of its answer.
_QUESTIONS = {
    "Whom did the Atlas launch?": "glenn",
    "Where is the Mariner spacecraft going?": "venus",
    "Which satellites warn of hurricanes?": "tiros",
    "Who spoke in 1630?": "bradford",
}
_OFF_TOPIC = "How long should I bake a potato?"
_MOST_TOKENS, _MASK_EVERY, _LONGEST_ANSWER, _PASSAGE = 1536, 7, 30, 48
_SURE = 0.9  # a probability
_FEWEST_TAGGED, _CLEAR_MARGIN = 10, 3.0


class Agreement(NamedTuple):
    report: str
    has_failed: bool = False


class _Reading(NamedTuple):
    """Each pair has the long model's, and then the source's. Its logits for a whole text have a row for each piece."""

    ids: np.ndarray  # of the text
    length: int
    pieces: int
    hidden: tuple[np.ndarray, np.ndarray]
    logits: tuple[np.ndarray, np.ndarray]


Read = Callable[..., _Reading | None]  # takes a question, or nothing


def agreement_at_length(
    family: Family, long: Checkpoint, source: Checkpoint, source_length: int, tokenizer: Tokenizer
) -> Agreement | None:
    """`source` computes what the source does, on up to `source_length` tokens. None if the text has no room."""
    head = family.head_of({"architectures": long.architectures})
    head = "encoder" if head == "multiple_choice" else head
    models = [_model(family, head, checkpoint) for checkpoint in (long, source)]
    read = functools.cache(functools.partial(_read, models, source_length, tokenizer, head))
    if not tokenizer.is_fast or (own := read(*[*_QUESTIONS][: head == "question_answering"])) is None:
        return None
    if head == "question_answering":
        result = _answers(read, tokenizer)
    elif head == "sequence_classification" and own.logits[0].size == 1:
        result = _ranking(read, own)
    else:
        checks = {"token_classification": _tags, "masked_lm": _bits, "sequence_classification": _labels}
        result = checks.get(head, _vectors)(own)
    how = "read whole" if own.pieces == 1 else f"on {own.pieces} overlapping pieces"
    return result._replace(
        report=f"At length: on {own.length:,} tokens of English, a token's last hidden state has a mean cosine of "
        f"{_cosine(*own.hidden).mean():.3f} to the source's {how}. {result.report}"
    )


def _tags(own: _Reading) -> Agreement:
    ours, theirs = (logits.argmax(axis=1) for logits in own.logits)
    tagged = [tags != np.bincount(theirs).argmax() for tags in (ours, theirs)]
    f1 = 2 * (tagged[1] & (ours == theirs)).sum() / max(1, np.sum(tagged))
    sure = (scipy.special.softmax(own.logits[1], axis=1).max(axis=1) > _SURE) & tagged[1]
    report = f"Its tags have an F1 of {f1:.2f} against the source's, which marks {tagged[1].sum()} tokens."
    return Agreement(report, f1 < 0.5 and sure.sum() >= max(_FEWEST_TAGGED, tagged[1].sum() / 2))


def _bits(own: _Reading) -> Agreement:
    """A language model is converted to be pretrained further, so it never fails."""
    labels = np.arange(len(own.ids[::_MASK_EVERY])), own.ids[::_MASK_EVERY]
    bits = [-scipy.special.log_softmax(x[::_MASK_EVERY], 1)[labels].mean() / np.log(2) for x in own.logits]
    return Agreement("It needs {:.2f} bits for a masked token, and the source {:.2f}.".format(*bits))


def _answers(read: Read, tokenizer: Tokenizer) -> Agreement:
    readings = [(word, own) for question, word in _QUESTIONS.items() if (own := read(question))]
    ours, theirs = (
        sum(word in str(tokenizer.decode(own.ids[_best_span(own.logits[side])])).lower() for word, own in readings)
        for side in range(2)
    )
    report = f"It answers {ours} of {len(readings)} questions rightly, and the source {theirs}."
    return Agreement(report, theirs >= 2 and 2 * ours < theirs)


def _labels(own: _Reading) -> Agreement:
    """By the margin between the label that all pieces get and the next best."""
    label, *others = set(own.logits[1].argmax(axis=1).tolist())
    ours, theirs = (x[label] - np.delete(x, label).max() for x in (own.logits[0], own.logits[1].mean(axis=0)))
    return Agreement(_logits(own), not others and theirs > _CLEAR_MARGIN and ours < theirs / 4)


def _ranking(read: Read, alone: _Reading) -> Agreement:
    """One score may be a reranker's, which should be higher for a question that the text answers."""
    on_topic, off_topic = (read(question) for question in ([*_QUESTIONS][1], _OFF_TOPIC))
    if on_topic is None or off_topic is None:
        return Agreement(_logits(alone))
    ours, theirs = (a.max() - b.max() for a, b in zip(on_topic.logits, off_topic.logits, strict=True))
    report = f"A question that the text answers scores {ours:.1f} above another, and {theirs:.1f} in the source."
    return Agreement(report, theirs > _CLEAR_MARGIN and ours < theirs / 4)


def _logits(own: _Reading) -> str:
    shown = ([round(float(x), 2) for x in logits[:9]] for logits in (own.logits[0], own.logits[1].mean(axis=0)))
    return "Its logits are {}, and the mean of the source's is {}.".format(*shown)


def _vectors(own: _Reading) -> Agreement:
    """Each passage's vector should be nearer to the source's for that passage than to those for the others."""
    count = max(1, len(own.ids) // _PASSAGE)
    ours, theirs = (np.array([part.mean(axis=0) for part in np.array_split(x, count)]) for x in own.hidden)
    found = (_cosine(ours[:, None], theirs).argmax(axis=1) == np.arange(count)).sum()
    whole = _cosine(ours.mean(axis=0), theirs.mean(axis=0))
    report = f"The text's mean vector has a cosine of {whole:.3f}, and {found} of {count} passages match the source's."
    return Agreement(report, 2 * found < count and count >= _FEWEST_TAGGED)


def _model(family: Family, head: str, checkpoint: Checkpoint) -> Pretrained:
    kind, options = family.classes[head], {"add_pooling_layer": False} if head == "encoder" else {}
    arrays = {name: x for name, x in checkpoint.arrays.items() if not name.startswith("pooler.")}
    arrays = {name: x for name, x in arrays.items() if not (options and kind.NAMES.is_head(name))}
    return assemble(kind, checkpoint._replace(arrays=arrays), "The model", {"implementation": "chunked", **options})


def _read(
    models: list[Pretrained], source_length: int, tokenizer: Tokenizer, head: str, *question: str
) -> _Reading | None:
    sample = tokenizer(*question, "a", verbose=False)
    if not (own := [at for at, owner in enumerate(sample.sequence_ids()) if owner == len(question)]):
        return None
    first, after, frame = own[0], own[-1] + 1, len(sample["input_ids"]) - len(own)
    text = " ".join(SPEECH.read_text(encoding="utf-8").split())
    # Whatever the question, the length is the same, and so is the compiled program.
    truth = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    ids = truth = truth[: max(0, min(_MOST_TOKENS, len(truth), models[0].config.max_length or _MOST_TOKENS) - frame)]
    if (room := min(source_length - frame, len(ids))) < 2:
        return None
    if head == "masked_lm":
        ids = np.where(np.arange(len(ids)) % _MASK_EVERY, ids, tokenizer.mask_token_id)

    def run(model: Pretrained, texts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each text's last hidden states and logits."""
        types = np.array(sample.get("token_type_ids") or [0] * len(sample["input_ids"]))
        types = np.minimum(types, getattr(model.config, "type_vocab_size", 1) - 1)
        types = np.r_[types[:first], np.full(len(texts[0]), types[first]), types[after:]]
        rows = (np.r_[sample["input_ids"][:first], x, sample["input_ids"][after:]] for x in texts)
        needs_question = head == "question_answering" and not model.config.input_plan.special_are_global
        given = types[None], np.arange(first)[None] if needs_question else None
        hidden, logits = map(np.stack, zip(*(_outputs(model, row[None], *given) for row in rows), strict=True))
        inside = slice(first, first + len(texts[0]))
        return hidden[:, inside], logits[:, inside] if logits.ndim == 3 else logits

    starts = np.unique(np.r_[: len(ids) - room : room * 3 // 4, len(ids) - room])
    # Each token is taken from the piece in which it is nearest to the middle.
    piece = np.abs(np.arange(len(ids))[:, None] - (starts + (room - 1) / 2)).argmin(axis=1)
    chosen = piece, np.arange(len(ids)) - starts[piece]
    (hidden,), (logits,) = run(models[0], [ids])
    their_hidden, their_logits = run(models[1], [ids[start : start + room] for start in starts])
    their_logits = their_logits[chosen] if their_logits.ndim == 3 else their_logits
    return _Reading(truth, len(ids) + frame, len(starts), (hidden, their_hidden[chosen]), (logits, their_logits))


@cards.jit
def _outputs(model: Pretrained, ids: np.ndarray, types: np.ndarray, places: np.ndarray | None) -> tuple[jax.Array, ...]:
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

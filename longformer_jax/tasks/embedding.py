"""A vector for each document, or for each of its passages."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.data import passages
from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.packing import Shape
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Piece, Place
from longformer_jax.errors import UsageError, option
from longformer_jax.layers.config import BandedConfig
from longformer_jax.layers.dense import ACTIVATIONS
from longformer_jax.layers.inputs import weighted_sums
from longformer_jax.layers.plan import Documents, Globals
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.tasks.predictor import Prediction, Predictor, example_in, listed_passes, lowered, model_arguments
from longformer_jax.tasks.settings import PASSAGE_TOKENS, EmbedderSettings
from longformer_jax.tasks.task import Batch, DeviceBatch
from longformer_jax.weights.sentence_modules import Dense, SentenceModules
from longformer_jax.weights.tokenizer import Tokenizer

_MOST_PASSAGES_COUNTED = 8
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": ACTIVATIONS["gelu"],
    "Sigmoid": jax.nn.sigmoid,
}


class Embedder(Predictor[BandedConfig, Pretrained, EmbedderSettings]):
    """A piece's anchor is how many of its first tokens the pooling leaves out."""

    HEAD = "encoder"
    COLUMNS: ClassVar = {"text": ("text",), "text_pair": ("text_pair",), "title": ("title",)}
    OPTIONAL = ("text_pair", "title")
    SETTINGS = EmbedderSettings
    PACKS = JOINS_PASSES = True

    what = "documents"  # for messages

    def __init__(self, config: BandedConfig, tokenizer: Tokenizer, settings: EmbedderSettings) -> None:
        self.modules = settings.modules or SentenceModules()
        self.poolings = self.modules.poolings if settings.pooling is None else (settings.pooling,)
        super().__init__(config, tokenizer, settings)
        self.prompt = self._chosen_prompt(settings.prompt, settings.prompt_name)
        self.has_global_tokens = bool(self.layout.global_positions(Piece(np.zeros(1, np.int32))))
        size = len(self.poolings) * config.hidden_size
        for step in (step for step in self.modules.steps if isinstance(step, Dense)):
            if step.weight.shape[1] != size:
                raise UsageError(f"The model's dense layer does not fit that pooling. Leave out {option('pooling')}.")
            size = len(step.weight)
        self.size = min(size, self.modules.most_features or size)

    def prompted(self, prompt: str | None, name: str | None = None, what: str = "documents") -> Self:
        """A copy that puts this text before each one, or the model's own of this name."""
        own = copy.copy(self)
        own.prompt, own.what = self._chosen_prompt(prompt, name), what
        return own

    def for_side(self, side: str) -> Self:
        """A copy for one side of a search: "query" or "document"."""
        own, what = (
            (self.settings.query_prompt, "queries") if side == "query" else (self.settings.document_prompt, "documents")
        )
        return self.prompted(self.modules.prompt_for(side) if own is None else own, what=what)

    def _chosen_prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self.modules.prompts
        if prompt is not None and (name is not None or not isinstance(prompt, str)):
            raise UsageError(f"Give either a text as {option('prompt')} or a name as {option('prompt_name')}.")
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise UsageError(f"The model has no prompt {name!r}; it has {known}. Give the text as {option('prompt')}.")
        return (prompts.get(name or self.modules.default_prompt_name or "") or "") if prompt is None else prompt

    @classmethod
    def example(cls, row: Row, settings: EmbedderSettings, tally: Tally) -> Example:
        if "text_pair" in row.columns:
            tally.say(f"A vector is of one text, so text_pair is not read. {option('text_column')} can choose it.")
        return example_in(row, "text", tally, title=text_in(row.values.get("title"), row.place, "title").strip())

    def global_tokens(self) -> Globals:
        """Otherwise the first token would know only its neighbours. A folder's own pooling goes with its config."""
        return "first token" if self.settings.pooling == "first" or self.settings.is_classifier else "none"

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        self.layout.tokenize_ahead(map(self._text, examples), with_offsets=False, length=self.settings.length)

    def pieces(self, example: Example, length: int, truncate: bool | None = None) -> list[Piece]:
        lead = {"prompt": self.prompt, "title": example.title and f"{example.title} ", "what": self.what}
        room, lowers_case = length - self.layout.special_count, self.modules.lowers_case
        parts = self.parts(example.document, room, length, truncate=truncate, lowers_case=lowers_case, **lead)
        return [self._piece(part.ids)._replace(extents=(part.extent,), weight=part.weight) for part in parts]

    def piece(self, example: Example, length: int | None) -> Piece:
        """For training, which reads one pass. With no `length`, it is not cut."""
        if length is None:
            return self._piece(self.layout.tokens_and_offsets(self._text(example))[0])
        return Embedder.pieces(self, example, length, truncate=True)[0]

    def _piece(self, ids: np.ndarray) -> Piece:
        return Piece(ids, anchors=min(self.prompt_piece(self.prompt).anchors, self.layout.first_start + len(ids)))

    def prompt_piece(self, prompt: str) -> Piece:
        ids = self.layout.tokens_and_offsets(self._cased(prompt))[0]
        return Piece(ids, anchors=self.layout.first_start + len(ids) if prompt and not self.modules.pools_prompt else 0)

    def lead_in(self, example: Example) -> str:
        return self.prompt + (example.title and f"{example.title} ")

    def _text(self, example: Example) -> str:
        return self._cased(self.lead_in(example) + example.document)

    def _cased(self, text: str) -> str:
        return text.lower() if self.modules.lowers_case else text

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        return super().inputs(pieces, length, global_count) | self._pooling_inputs([[x] for x in pieces], length, 1)

    def packed_inputs(self, rows: Sequence[Sequence[Piece]], shape: Shape) -> Batch:
        return super().packed_inputs(rows, shape) | self._pooling_inputs(rows, shape.length, shape.documents)

    def _pooling_inputs(self, rows: Sequence[Sequence[Piece]], length: int, documents: int) -> Batch:
        return {
            "skipped": np.array([[x.anchors for x in own] + [0] * (documents - len(own)) for own in rows], np.int32)
        }

    def outputs(self, model: Pretrained, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> jax.Array:
        """[rows, features], or for packed rows [rows, documents, features]."""
        hidden = model(**(arguments := model_arguments(inputs)), dropout_key=dropout_key).last_hidden_state
        sizes = inputs["attention_mask"].sum(axis=1, keepdims=True)
        documents = arguments.get("documents") or Documents(0 * sizes, sizes)
        places = jnp.arange(hidden.shape[1]) - documents.starts[..., None]
        counted = documents.members(hidden.shape[1]) & (places >= inputs["skipped"][..., None])
        weights = {
            "first": places == inputs["skipped"][..., None],
            "last": places == (documents.ends - documents.starts)[..., None] - 1,
            "weighted_mean": counted * (places + 1),
        }

        def pool(name: str) -> jax.Array:
            if name == "max":
                owners = jnp.where(counted.any(axis=1), counted.argmax(axis=1), -1)
                highest = jax.vmap(lambda x, own: jax.ops.segment_max(x, own, counted.shape[1]))(hidden, owners)
                return jnp.where(counted.any(axis=2, keepdims=True), highest, 0)
            total = jnp.maximum(1, (own := weights.get(name, counted).astype(jnp.float32)).sum(axis=2, keepdims=True))
            return weighted_sums(hidden, own) / total ** (0.5 if name == "mean_sqrt_length" else 1)

        vectors = jnp.concatenate(list(map(pool, self.poolings)), axis=2)
        return vectors if "documents" in arguments else vectors[:, 0]

    def unit_vectors(self, model: Pretrained, inputs: DeviceBatch, dropout_key: jax.Array) -> jax.Array:
        """What `decide` gives, normalised, in a form that can be differentiated."""
        vectors = self.outputs(model, inputs, dropout_key)
        for step in self.modules.steps:
            if isinstance(step, Dense):
                vectors = _ACTIVATIONS[step.activation](vectors @ step.weight.T + step.bias)
            else:
                vectors = _unit(vectors)
        return _unit(vectors[:, : self.size])

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        """The passes count by their tokens, before any dense layer or normalisation."""
        if len(pieces) == 1:
            return {"embedding": self.modules(outputs[0])}
        pooled = np.average(outputs, axis=0, weights=[piece.weight for piece in pieces]).astype(np.float32)
        passes = listed_passes(example, pieces, ({"embedding": self.modules(own)} for own in outputs))
        return passes | {"embedding": self.modules(pooled)}


class Passages(NamedTuple):
    """Those in one sequence."""

    bounds: np.ndarray  # their first tokens, and the last one's end
    spans: list[tuple[int, int]]  # their characters in the document


class PassageEmbedder(Embedder):
    """Late chunking (Günther et al., 2024): the model reads the whole text, and then each passage is pooled apart.

    A text that is longer than the model goes on in further sequences.
    """

    def __init__(self, config: BandedConfig, tokenizer: Tokenizer, settings: EmbedderSettings) -> None:
        super().__init__(config, tokenizer, settings)
        if self.poolings != ("mean",):
            raise UsageError(
                f"A passage's vector is a mean, and the model has {' and '.join(self.poolings)} pooling. "
                f"Set {option('pooling')} to mean."
            )
        self.passage_tokens = settings.passage_tokens or min(PASSAGE_TOKENS, settings.length // 2)

    def counted_passages(self, queries: Iterable[Example]) -> np.ndarray:
        """How many make a document's score. A query that is longer than a passage is about more than any one holds."""
        sizes = (len(self.layout.tokens_and_offsets(query.document)[0]) for query in queries)
        return np.clip([-(-size // self.passage_tokens) for size in sizes], 1, _MOST_PASSAGES_COUNTED)

    def tokenize_ahead(self, examples: Sequence[Example]) -> None:
        self.layout.tokenize_ahead(map(self._text, examples), with_offsets=True)

    def pieces(self, example: Example, length: int, truncate: bool | None = None) -> list[Piece]:
        """The prompt is in every sequence and in no passage. A title counts to the first passage."""
        lead = len(self.lead_in(example))
        ids, offsets = self.layout.tokens_and_offsets(text := self._text(example))
        prompt, ids = np.split(ids, [np.count_nonzero(offsets[:, 1] <= len(self.prompt))])
        offsets, room = offsets[len(prompt) :], length - self.layout.special_count - len(prompt)
        if self.passage_tokens > room:
            raise UsageError(f"A sequence has room for {room:,} tokens of text. Lower {option('passage_tokens')}.")
        if not len(ids):
            return [Piece(prompt, anchors=Passages(np.array([0, self.layout.length(Piece(prompt))]), [(0, 0)]))]
        starts, pieces = np.array(passages.passage_starts(text, offsets, self.passage_tokens)), list[Piece]()
        how = "cut to fit" if self.settings.truncate else "read in several passes of"
        self.tally.add(f"documents {how} {length:,} tokens", len(ids) > room)
        while len(starts) > 1 and not (pieces and self.settings.truncate):
            own = starts[starts <= starts[0] + room]
            spans = [
                _trimmed(example.document, offsets[a, 0] - lead, offsets[b - 1, 1] - lead) for a, b in pairwise(own)
            ]
            bounds = own - own[0] + self.layout.first_start + len(prompt)
            pieces.append(Piece(np.concatenate([prompt, ids[own[0] : own[-1]]]), anchors=Passages(bounds, spans)))
            starts = starts[len(own) - 1 :]
        return pieces

    def _pooling_inputs(self, rows: Sequence[Sequence[Piece]], length: int, documents: int) -> Batch:
        """Each token's passage, by its number in the row."""
        numbers = np.full((len(rows), length), -1, np.int32)
        for piece, (row, slot, start, _) in self.layout.places(rows):
            bounds = start + piece.anchors.bounds
            own = self._first_passage(start, slot) + np.arange(len(bounds) - 1)
            numbers[row, bounds[0] : bounds[-1]] = own.repeat(np.diff(bounds))
        return {"passages": numbers}

    def _first_passage(self, start: int, slot: int) -> int:
        """It leaves room for as many as the sequences before it can have."""
        return start // (self.passage_tokens // 2) + slot

    def outputs(self, model: Pretrained, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> jax.Array:
        """Each passage's sum."""
        hidden = model(**model_arguments(inputs)).last_hidden_state
        documents = inputs["document_starts"].shape[1] if "document_starts" in inputs else 1
        count = self._first_passage(hidden.shape[1], documents)
        return jax.vmap(lambda x, own: jax.ops.segment_sum(x, own, count))(hidden, inputs["passages"])

    def part(self, results: np.ndarray, place: Place) -> np.ndarray:
        first = self._first_passage(place.start, place.slot)
        return results[place.row, first : self._first_passage(place.end, place.slot + 1)]

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[np.ndarray]) -> Prediction:
        found = []
        for piece, sums in zip(pieces, outputs, strict=True):
            for span, total, size in zip(
                piece.anchors.spans, sums, np.diff(piece.anchors.bounds).tolist(), strict=False
            ):
                start, end, text = example.as_written(*span)
                found.append({"start": start, "end": end, "text": text, "embedding": self.modules(total / size)})
        return {"passages": found}

    def _cased(self, text: str) -> str:
        return lowered(text) if self.modules.lowers_case else text


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[(start := max(0, int(start))) : max(0, end)]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.maximum((vectors**2).sum(axis=-1, keepdims=True), 1e-24))

"""A vector for each document, or for each of its passages."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from longformer_jax.data import passages
from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Globals, Piece
from longformer_jax.errors import UsageError, option
from longformer_jax.layers.config import BandedConfig
from longformer_jax.layers.dense import ACTIVATIONS
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.tasks.predictor import Prediction, Predictor, example_in, model_arguments
from longformer_jax.tasks.task import Batch, DeviceBatch
from longformer_jax.weights.folder import Json
from longformer_jax.weights.sentence_modules import Dense, SentenceModules
from longformer_jax.weights.tokenizer import Tokenizer

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": ACTIVATIONS["gelu"],
    "Sigmoid": jax.nn.sigmoid,
}


class Embedder(Predictor[BandedConfig, Pretrained]):
    """A piece's anchor is how many of its first tokens the pooling leaves out."""

    HEAD = "encoder"
    COLUMNS: ClassVar = {"text": ("text",), "text_pair": ("text_pair",), "title": ()}  # a title only if it is named
    OPTIONAL = ("text_pair", "title")
    CHOICES: ClassVar = {"pooling": (None, "mean", "first")}
    SETTINGS: ClassVar = dict.fromkeys(("pooling", "prompt", "prompt_name"))

    what = "documents"  # for messages

    def __init__(self, config: BandedConfig, tokenizer: Tokenizer, settings: Json) -> None:
        self.modules: SentenceModules = settings["modules"]
        self.poolings = self.modules.poolings if settings["pooling"] is None else (settings["pooling"],)
        super().__init__(config, tokenizer, settings)
        self.choose_prompt(settings["prompt"], settings["prompt_name"])
        self.has_global_tokens = bool(self.layout.global_positions(Piece(np.zeros(1, np.int32))))
        size = len(self.poolings) * config.hidden_size
        for step in (step for step in self.modules.steps if isinstance(step, Dense)):
            if step.weight.shape[1] != size:
                raise UsageError(f"The model's dense layer does not fit that pooling. Leave out {option('pooling')}.")
            size = len(step.weight)
        self.size = min(size, self.modules.most_features or size)

    def choose_prompt(self, prompt: str | None, name: str | None) -> None:
        prompts = self.modules.prompts
        if prompt is not None and (name is not None or not isinstance(prompt, str)):
            raise UsageError(f"Give either a text as {option('prompt')} or a name as {option('prompt_name')}.")
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise UsageError(f"The model has no prompt {name!r}; it has {known}. Give the text as {option('prompt')}.")
        self.prompt = (prompts.get(name or self.modules.default_prompt_name or "") or "") if prompt is None else prompt

    def read_as(self, side: str, prompt: str | None = None) -> None:
        """From now on, texts are those of this side of a search: "query" or "document"."""
        self.what = "queries" if side == "query" else "documents"
        self.prompt = self.modules.prompt_for(side) if prompt is None else prompt

    @classmethod
    def example(cls, row: Row, settings: Json, tally: Tally) -> Example:
        if "text_pair" in row.columns:
            tally.say(f"A vector is of one text, so text_pair is not read. {option('text_column')} can choose it.")
        return example_in(row, "text", tally, title=text_in(row.values.get("title"), row.place, "title").strip())

    def global_tokens(self) -> Globals:
        """Otherwise the first token would know only its neighbours, and a classifier was trained so."""
        return "first token" if "first" in self.poolings or self.settings["is_classifier"] else "none"

    def pieces(self, example: Example, length: int) -> list[Piece]:
        return [self.piece(example, length)]

    def piece(self, example: Example, length: int | None) -> Piece:
        """With no `length`, it is not cut."""
        text = self._cased(self.lead_in(example) + example.document)
        if length is None:
            ids = self.layout.tokens_and_offsets(text)[0]
        else:
            ids = self.cut(text, length - self.layout.special_count, self.what, length)
        return Piece(ids, anchors=min(self.prompt_piece(self.prompt).anchors, self.layout.first_start + len(ids)))

    def prompt_piece(self, prompt: str) -> Piece:
        ids = self.layout.tokens_and_offsets(self._cased(prompt))[0]
        return Piece(ids, anchors=self.layout.first_start + len(ids) if prompt and not self.modules.pools_prompt else 0)

    def lead_in(self, example: Example) -> str:
        return self.prompt + (example.title and f"{example.title} ")

    def _cased(self, text: str) -> str:
        return text.lower() if self.modules.lowers_case else text

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        skipped = np.array([[piece.anchors] for piece in pieces], np.int32)
        return super().inputs(pieces, length, global_count) | {"skipped": skipped}

    def outputs(self, model: Pretrained, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> jax.Array:
        hidden = model(**model_arguments(inputs), dropout_key=dropout_key).last_hidden_state
        places = jnp.arange(hidden.shape[1])
        counted = inputs["attention_mask"] & (places >= inputs["skipped"])
        weights = {
            "first": places == inputs["skipped"],
            "last": places == inputs["attention_mask"].sum(axis=1, keepdims=True) - 1,
            "weighted_mean": counted * (places + 1),
        }

        def pool(name: str) -> jax.Array:
            if name == "max":
                return hidden.max(axis=1, where=counted[..., None], initial=-jnp.inf)
            own = weights.get(name, counted).astype(jnp.float32)[..., None]
            return (hidden * own).sum(axis=1) / own.sum(axis=1) ** (0.5 if name == "mean_sqrt_length" else 1)

        return jnp.concatenate(list(map(pool, self.poolings)), axis=1)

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
        return {"embedding": self.modules(outputs[0])}


class Passages(NamedTuple):
    """Those in one sequence."""

    bounds: np.ndarray  # their first tokens, and the last one's end
    spans: list[tuple[int, int]]  # their characters in the document


class PassageEmbedder(Embedder):
    """Late chunking (Günther et al., 2024): the model reads the whole text, and then each passage is pooled apart.

    A text that is longer than the model goes on in further sequences.
    """

    SETTINGS: ClassVar = Embedder.SETTINGS | {"passage_tokens": None}
    LEAST: ClassVar = {"passage_tokens": passages.FEWEST_TOKENS}

    def __init__(self, config: BandedConfig, tokenizer: Tokenizer, settings: Json) -> None:
        super().__init__(config, tokenizer, settings)
        if self.poolings != ("mean",):
            raise UsageError(
                f"A passage's vector is a mean, and the model has {' and '.join(self.poolings)} pooling. "
                f"Set {option('pooling')} to mean."
            )
        self.passage_tokens: int = settings["passage_tokens"] or min(passages.USUAL_TOKENS, settings["length"] // 2)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        """The prompt is in every sequence and in no passage. A title counts to the first passage."""
        lead = len(self.lead_in(example))
        ids, offsets = self.layout.tokens_and_offsets(text := self._cased(self.lead_in(example) + example.document))
        prompt, ids = np.split(ids, [np.count_nonzero(offsets[:, 1] <= len(self.prompt))])
        offsets, room = offsets[len(prompt) :], length - self.layout.special_count - len(prompt)
        if self.passage_tokens > room:
            raise UsageError(f"A sequence has room for {room:,} tokens of text. Lower {option('passage_tokens')}.")
        if not len(ids):
            return [Piece(prompt, anchors=Passages(np.array([0, self.layout.length(Piece(prompt))]), [(0, 0)]))]
        starts, pieces = np.array(passages.passage_starts(text, offsets, self.passage_tokens)), []
        self.tally.add(f"documents read in several sequences of {length:,} tokens", len(ids) > room)
        while len(starts) > 1:
            own = starts[starts <= starts[0] + room]
            spans = [
                _trimmed(example.document, offsets[a, 0] - lead, offsets[b - 1, 1] - lead) for a, b in pairwise(own)
            ]
            bounds = own - own[0] + self.layout.first_start + len(prompt)
            pieces.append(Piece(np.concatenate([prompt, ids[own[0] : own[-1]]]), anchors=Passages(bounds, spans)))
            starts = starts[len(own) - 1 :]
        return pieces

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        most = length // (self.passage_tokens // 2) + 2
        bounds = [np.pad(x.anchors.bounds, (0, most - len(x.anchors.bounds)), "edge") for x in pieces]
        return self.layout.pad(pieces, length, global_count) | {"bounds": np.array(bounds, np.int32)}

    def outputs(self, model: Pretrained, inputs: DeviceBatch, dropout_key: jax.Array | None = None) -> jax.Array:
        """Each passage's sum."""
        hidden, bounds = model(**model_arguments(inputs)).last_hidden_state, inputs["bounds"]

        def sums(hidden: jax.Array, bounds: jax.Array) -> jax.Array:
            owners = jnp.searchsorted(bounds, jnp.arange(len(hidden)), "right", method="compare_all")
            return jax.ops.segment_sum(hidden, owners, len(bounds) + 1, indices_are_sorted=True)[1:-1]

        return jax.vmap(sums)(hidden, bounds)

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
        """The one letter whose lower case is two would shift the offsets."""
        return super()._cased(text.replace("\u0130", "I") if self.modules.lowers_case else text)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    part = text[(start := max(0, int(start))) : max(0, end)]
    start += len(part) - len(part.lstrip())
    return start, start + len(part.strip())


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * jax.lax.rsqrt(jnp.maximum((vectors**2).sum(axis=-1, keepdims=True), 1e-24))

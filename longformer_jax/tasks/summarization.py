"""Summarisation with LED."""

import dataclasses
import types
from collections.abc import Iterable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from longformer_jax.data.examples import Example, Tally, text_in
from longformer_jax.data.readers.tables import Row
from longformer_jax.data.sequences import Piece, TextEncoder
from longformer_jax.data.words import words_in_any_script
from longformer_jax.errors import UsageError, option
from longformer_jax.files import Json
from longformer_jax.models.led.config import LEDConfig
from longformer_jax.models.led.model import (
    LEDForConditionalGeneration,
    check_generation,
    check_target_length,
    generate_with_logits,
)
from longformer_jax.models.led.names import BIAS
from longformer_jax.tasks.fine_tuning import FineTuningTask, RowLosses, TrainingRow, task_keys, token_losses
from longformer_jax.tasks.from_pretrained import DROPOUT, ENCODER_KEYS, LAYER_KEYS
from longformer_jax.tasks.predictor import Prediction, Predictor, example_in, model_arguments
from longformer_jax.tasks.settings import SummarizerSettings
from longformer_jax.tasks.starting_model import StartingModel
from longformer_jax.tasks.task import Batch, DeviceBatch, Metric
from longformer_jax.weights.generation import GENERATION_CHANGES
from longformer_jax.weights.tokenizer import IGNORE_INDEX, Tokenizer

_USUAL_SUMMARY_TOKENS = 256
_ROUGE = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_STEMMED = tuple(f"{name}_stemmed" for name in _ROUGE)


class Summarizer(Predictor[LEDConfig, LEDForConditionalGeneration, SummarizerSettings]):
    """A piece's anchors are its summary's labels, if it has one."""

    HEAD = "generation"
    COLUMNS: ClassVar = {"text": ("document", "text", "article"), "summary": ("summary", "abstract", "highlights")}
    ANSWER = "summary"
    SETTINGS = SummarizerSettings
    GLOBALS = "first token"
    MOST_ROWS = 8  # each has its beams' caches, however short its document

    def __init__(self, config: LEDConfig, tokenizer: Tokenizer, settings: SummarizerSettings) -> None:
        super().__init__(config, tokenizer, settings)
        self.generation = config.generation.changed(settings.generation)
        self.summary_length = settings.max_summary_tokens or min(
            _USUAL_SUMMARY_TOKENS, config.max_decoder_position_embeddings
        )
        check_generation(config, self.generation)
        check_target_length(config, option("max_summary_tokens"), self.summary_length)

    @classmethod
    def example(cls, row: Row, settings: SummarizerSettings, tally: Tally) -> Example:
        summary = text_in(row.values["summary"], row.place, "summary").strip() if "summary" in row.values else None
        if summary == "":
            raise UsageError(f"{row.place} has no summary. Give it one, or take the row out.")
        return example_in(row, "text", tally, answer=summary)

    def pieces(self, example: Example, length: int) -> list[Piece]:
        specials, labels = self.layout.special_count, None
        if example.answer is not None:
            summary = Piece(self.cut(example.answer, self.summary_length - specials, "summaries", self.summary_length))
            labels = self.layout.pad([summary], self.layout.length(summary), 0)["input_ids"][0]
        return [piece._replace(anchors=labels) for piece in super().pieces(example, length)]

    def inputs(self, pieces: Sequence[Piece], length: int, global_count: int) -> Batch:
        batch = super().inputs(pieces, length, global_count)
        return batch if pieces[0].anchors is None else batch | {"labels": padded_labels(pieces, self.summary_length)}

    def outputs(
        self, model: LEDForConditionalGeneration, inputs: DeviceBatch, dropout_key: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        keys = jnp.broadcast_to(jax.random.key(self.settings.seed or 0), len(inputs["input_ids"]))
        tokens, logits = generate_with_logits(model, inputs, self.generation, keys)
        if logits is None:
            return {"tokens": tokens}
        loss, scored = token_losses(logits, inputs["labels"])
        return {"tokens": tokens, "loss": loss, "scored": scored}

    def decide(self, example: Example, pieces: Sequence[Piece], outputs: Sequence[PyTree]) -> Prediction:
        scores = dict(outputs[0])
        if (tokens := scores.pop("tokens"))[0] < 0:
            raise FloatingPointError(f"{example.place} makes the model give NaN.")
        text = str(self.layout.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)).strip()
        stopped = (
            self.config.eos_token_id in tokens[1 : -1 if self.generation.forced_eos_token_id is not None else None]
        )
        self.tally.add(f"summaries that ran to max_length ({self.generation.length})", not stopped)
        self.tally.add("summaries that came out empty", not text)
        return {"summary": text} | {name: value.item() for name, value in scores.items()}

    def score(self, results: Iterable[tuple[Example, Prediction]]) -> dict[str, float]:
        from nltk.tokenize.punkt import PunktSentenceTokenizer
        from rouge_score import rouge_scorer, tokenizers

        # Given a tokenizer, it does not log through absl, which would set up the root logger.
        scorers = [rouge_scorer.RougeScorer(_ROUGE, tokenizer=tokenizers.DefaultTokenizer(x)) for x in (False, True)]
        # Its own tokenizer reads only a to z, and would give any other script a score of 0.
        for_others = rouge_scorer.RougeScorer(_ROUGE, tokenizer=types.SimpleNamespace(tokenize=words_in_any_script))
        splitter = PunktSentenceTokenizer()  # untrained, so it needs no download
        totals, count = np.zeros(2 + 2 * len(_ROUGE)), 0
        for example, prediction in results:
            pair = ["\n".join(splitter.tokenize(text)) for text in (example.answer, prediction["summary"])]
            letters = [character for character in example.answer if character.isalpha()]
            is_latin = 2 * sum(map(str.isascii, letters)) >= len(letters)
            found = [scorer.score(*pair) for scorer in scorers] if is_latin else [for_others.score(*pair)] * 2
            scores = [own[name].fmeasure for own in found for name in _ROUGE]
            totals, count = totals + np.array([prediction["loss"], prediction["scored"], *scores]), count + 1
        nats, tokens, *rouge = (totals / count).tolist()
        return {**dict(zip((*_ROUGE, *_STEMMED), rouge, strict=True)), "loss": nats / tokens, "examples": count}


class SummarizationTask(FineTuningTask[LEDForConditionalGeneration, SummarizerSettings]):
    """Writes a summary of a document, with an LED or from a BART."""

    NAME = "summarization"
    IS_DEFAULT = True
    PREDICTOR = Summarizer
    predictor: Summarizer
    KEYS = task_keys(Summarizer, LAYER_KEYS) | {
        **{f"model.{name}": DROPOUT for name in ("dropout", "attention_dropout", "activation_dropout")},
        # What bfloat16 costs was measured on RoBERTa, not on BART.
        "residual_dtype": ENCODER_KEYS["residual_dtype"]._replace(
            default="float32", help="Between the encoder's layers."
        ),
        **{f"generation.{name}": own for name, own in GENERATION_CHANGES.items()},
    }

    _label_width = 0  # of the longest summary in training

    def with_head(self, start: StartingModel, head: Json) -> StartingModel:
        """Every target is wrapped in the first and last token, so decoding forces them."""
        config, tokenizer = start.config, start.tokenizer
        longest = min(
            (self.settings.max_summary_tokens or _USUAL_SUMMARY_TOKENS) + 1, config.max_decoder_position_embeddings
        )
        changes = {"forced_bos_token_id": config.bos_token_id, "forced_eos_token_id": config.eos_token_id}
        sizes = [
            min(len(ids) + 3, longest) for ids in TextEncoder(tokenizer).ids([x.answer for x in self.data.training])
        ]
        changes |= {"min_length": min(config.generation.min_length, min(sizes) - 1)}
        changes |= {"max_length": max(config.generation.max_length or longest, *sizes)}
        changes |= {name: value for name, value in self.config.generation.items() if value is not None}
        return dataclasses.replace(
            start, config=dataclasses.replace(config, generation=config.generation.changed(changes))
        )

    def metrics(self) -> Sequence[Metric]:
        return [*map(Metric, ("rouge2", *_ROUGE, *_STEMMED)), Metric("loss", higher_is_better=False)]

    def is_trainable(self, name: str) -> bool:
        return name != BIAS  # a buffer in transformers

    def training_rows(self, example: Example, length: int, random: np.random.Generator) -> list[TrainingRow]:
        (piece,) = self.predictor.pieces(example, length)
        self._label_width = max(self._label_width, len(piece.anchors))
        shortest, longest = self.predictor.generation.min_length, self.predictor.generation.length
        outside = f"summaries outside generation.min_length and .max_length ({shortest} to {longest} tokens)"
        self.predictor.tally.add(outside, not shortest < len(piece.anchors) + 1 <= longest)
        return [TrainingRow([piece], None)]

    def collate(
        self, rows: Sequence[TrainingRow], length: int, global_count: int, random: np.random.Generator
    ) -> Batch:
        labels = padded_labels([row.pieces[0] for row in rows], self._label_width)
        return super().collate(rows, length, global_count, random) | {"labels": labels}

    def row_losses(self, model: LEDForConditionalGeneration, batch: DeviceBatch, dropout_key: jax.Array) -> RowLosses:
        out = model(**model_arguments(batch), labels=batch["labels"], dropout_key=dropout_key)
        return token_losses(out.logits, batch["labels"])


def padded_labels(pieces: Sequence[Piece], width: int) -> np.ndarray:
    return np.array([np.pad(x.anchors, (0, width - len(x.anchors)), constant_values=IGNORE_INDEX) for x in pieces])

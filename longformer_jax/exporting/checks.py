"""Holds an ONNX graph to the model in JAX, on short, long and padded input."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np
import onnxruntime
from jaxtyping import PyTree

from longformer_jax.conversion.agreement import SPEECH
from longformer_jax.devices import cards
from longformer_jax.errors import UsageError
from longformer_jax.inference.trained import TrainedModel
from longformer_jax.layers.inputs import planned_globals
from longformer_jax.models.pretrained import Pretrained
from longformer_jax.tasks.embedding import Embedder
from longformer_jax.weights.folder import Arrays
from longformer_jax.weights.sentence_modules import CrossEncoder, SentenceModules

_TOLERANCE = 1e-3  # as a share of the largest result, if that is above 1
_LONGEST, _QUESTION = 1536, "Who spoke?"
_READ_PAIRS = ("sequence_classification", "question_answering", "multiple_choice")


class Samples:
    def __init__(
        self, trained: TrainedModel, head: str, names: Sequence[str], modules: SentenceModules | CrossEncoder | None
    ) -> None:
        self._trained, self._head, self._modules, self._in_float32 = trained, head, modules, dict[str, Arrays]()
        speech, self._length = SPEECH.read_text(encoding="utf-8"), min(trained.config.max_length or _LONGEST, _LONGEST)
        short = speech[: min(60, self._length // 2)]
        # In the last, one text may get full attention and the other not.
        batches = {"short": [short], "long": [speech], "padded": [speech[len(speech) // 2 :], short]}
        self.inputs: dict[str, Arrays] = {}
        for kind, texts in batches.items():
            given = ([_QUESTION] * len(texts), texts) if head in _READ_PAIRS else (texts,)
            given = given[::-1] if head == "multiple_choice" else given
            encoded = trained.tokenizer(
                *given, padding=True, truncation=True, max_length=self._length, return_attention_mask=True
            )
            self.inputs[kind] = {name: np.array(encoded[name], np.int64) for name in names}
            if head == "multiple_choice":
                self.inputs[kind] = {name: np.stack([x, x[::-1]], axis=1) for name, x in self.inputs[kind].items()}

    def check(self, graph: Path) -> str:
        self._in_float32, worst = self._run(graph), 0.0
        for kind, results in self._in_float32.items():
            for name, wanted in self._expected(kind).items():
                worst = max(worst, error := float(np.abs(results[name] - wanted).max()))
                if not error <= _TOLERANCE * max(1, np.abs(wanted).max()):
                    raise UsageError(
                        f"On {kind} input the graph's {name} differs from the model's by {error:.1e}, so it was not "
                        "saved. Please report this, with the model's config.json."
                    )
        longest = self.inputs["long"]["input_ids"].shape[-1]
        return (
            f"In float32 it is within {worst:.1e} of the model, on short, padded and long input of {longest:,} tokens."
        )

    def agreement(self, quantized: Path) -> str:
        """With the graph that `check` ran."""
        runs = self._run(quantized), self._in_float32
        name = next(x for x in ("sentence_embedding", "start_logits", "logits") if x in runs[0]["long"])
        new, old = ([row for results in run.values() for row in self._rows(results[name])] for run in runs)
        if not all(np.isfinite(row).all() for row in new):
            raise UsageError("In int8 the graph gives NaN, so it was not saved. Export it in float32.")
        if name == "sentence_embedding":
            cosine = min(x @ y / np.linalg.norm(x) / np.linalg.norm(y) for x, y in zip(new, old, strict=True))
            return f"In int8, its vectors have a cosine of at least {cosine:.4f} with float32's."
        error = max(np.abs(x - y).max() for x, y in zip(new, old, strict=True))
        same = sum(x.argmax() == y.argmax() for x, y in zip(new, old, strict=True))
        choices = f", and {same:,} of {len(new):,} predictions are the same" * (len(new[0]) > 1)
        return f"In int8, its logits are within {error:.2g} of float32's{choices}. Score it on your own data too."

    def _rows(self, results: np.ndarray) -> list[np.ndarray]:
        """One for each prediction. `_masked` has left zeros at padding."""
        return [row for row in results.reshape(-1, results.shape[-1]) if row.any()]

    def _run(self, graph: Path) -> dict[str, Arrays]:
        session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return {
            x: self._masked(x, dict(zip(names, session.run(names, y), strict=True))) for x, y in self.inputs.items()
        }

    def _masked(self, kind: str, results: Arrays) -> Arrays:
        real = self.inputs[kind]["attention_mask"]
        by_token = {name for name, x in results.items() if x.ndim == 3 or name.endswith("_logits")}
        return {name: (x.T * real.T).T if name in by_token else x for name, x in results.items()}

    def _expected(self, kind: str) -> Arrays:
        model, given = self._trained.model(self._head), {x: y.astype(np.int32) for x, y in self.inputs[kind].items()}
        if self._head in ("question_answering", "multiple_choice"):  # a stock model's call wants them named
            ids, mask = (given[x].reshape(-1, given[x].shape[-1]) for x in ("input_ids", "attention_mask"))
            places = planned_globals(self._trained.config, ids, None, mask, model.GLOBALS)  # type: ignore[attr-defined]
            given["global_indices"] = np.reshape(places, (*given["input_ids"].shape[:-1], -1))
        with jax.default_matmul_precision("highest"):
            out = cards.jit(lambda model: model(**given))(model)
            results = {
                name: np.asarray(x) for name, x in vars(out).items() if x is not None and name != "pooler_output"
            }
            if isinstance(self._modules, SentenceModules):
                results["sentence_embedding"] = self._vectors(model, given)
        if isinstance(self._modules, CrossEncoder):
            results["scores"] = self._modules.activated(results["logits"])
        return self._masked(kind, results)

    def _vectors(self, model: Pretrained, given: Arrays) -> np.ndarray:
        """As `embed` pools them, which takes its padding on the right."""
        embedder, real = cast(Embedder, self._trained.embedding({}).predictor), given["attention_mask"]
        order = np.argsort(1 - real, axis=1, kind="stable")
        inputs: PyTree = {name: np.take_along_axis(x, order, 1) for name, x in given.items()}
        pooled = cards.jit(lambda own: embedder.outputs(own, inputs | {"skipped": 0 * real[:, :1]}))(model)
        return np.array([embedder.modules(row) for row in np.asarray(pooled)])

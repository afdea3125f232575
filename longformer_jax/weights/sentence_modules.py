"""What a sentence-transformers folder adds to its encoder: pooling, dense layers, normalisation and prompts."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy

from longformer_jax.errors import UsageError, first_line
from longformer_jax.files import JsonDict, read_json, write_json
from longformer_jax.weights.folder import CONFIG, WEIGHTS, Source, read_arrays

MODULES, ENCODER_SETTINGS, SETTINGS = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"

# Our name for each pooling, by theirs. Older folders have a flag for each, and join the vectors in this order.
_POOLINGS = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_length", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * scipy.special.ndtr(x),
    "Sigmoid": lambda x: scipy.special.expit(x),
}
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_VECTOR = "sentence_embedding"


class UnknownModuleError(UsageError):
    def __init__(self, origin: str, module: str) -> None:
        super().__init__(f"{origin} has {module}, which only sentence-transformers can run. Use it there.")
        self.module = module


class Dense(NamedTuple):
    weight: np.ndarray
    bias: Any
    activation: str

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return _ACTIVATIONS[self.activation](self.weight @ vector + self.bias)


def normalize(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


@dataclasses.dataclass(frozen=True)
class SentenceModules:
    """The defaults are for a folder that has none."""

    poolings: tuple[str, ...] = ("mean",)
    pools_prompt: bool = True
    steps: tuple[Callable[[np.ndarray], np.ndarray], ...] = ()
    most_features: int | None = None
    lowers_case: bool = False
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"
    files: Mapping[str, Path] = dataclasses.field(default_factory=dict)

    def __call__(self, pooled: np.ndarray) -> np.ndarray:
        for step in self.steps:
            pooled = step(pooled)
        return pooled[: self.most_features].astype(np.float32)

    def __str__(self) -> str:
        steps = ["a dense layer" if isinstance(step, Dense) else "normalisation" for step in self.steps]
        prompts = [f"the prompt {name!r}" for name, text in self.prompts.items() if text]
        return ", ".join([f"{' and '.join(self.poolings)} pooling", *steps, *prompts])

    def prompt_for(self, side: str) -> str:
        """For "query" or "document", as in `encode_query` and `encode_document`."""
        named = [self.prompts[name] for name in _PROMPT_NAMES[side] if name in self.prompts]
        return (named[0] if named else self.prompts.get(self.default_prompt_name or "")) or ""

    def write_changed(self, folder: Path, max_length: int, hidden_size: int) -> None:
        """As `write`, but with the pooling, prompts and similarity that it has now. It may come from no folder."""
        self.write(folder, max_length)
        if not self.files:
            kinds = {"": "Transformer", "1_Pooling": "Pooling"} | ({"2_Normalize": "Normalize"} if self.steps else {})
            listed = [
                {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for number, (path, kind) in enumerate(kinds.items())
            ]
            (folder / MODULES).write_text(json.dumps(listed, indent=2), encoding="utf-8")
        if len(self.poolings) == 1:
            pooling = folder / json.loads((folder / MODULES).read_bytes())[1]["path"]
            pooling.mkdir(exist_ok=True)
            flags = {f"pooling_mode_{flag}": ours in self.poolings for ours, flag in _POOLINGS.values()}
            sizes = {"word_embedding_dimension": hidden_size, "include_prompt": self.pools_prompt}
            write_json(pooling / CONFIG, sizes | flags)
        general = read_json(folder / SETTINGS) if SETTINGS in self.files else {}
        write_json(folder / SETTINGS, general | {"prompts": dict(self.prompts), "similarity_fn_name": self.similarity})

    def write(self, folder: Path, max_length: int) -> None:
        for name, path in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        settings = read_json(folder / ENCODER_SETTINGS) if ENCODER_SETTINGS in self.files else {}
        write_json(folder / ENCODER_SETTINGS, settings | {"max_seq_length": max_length})


def read_sentence_modules(source: Source) -> SentenceModules | None:
    files: dict[str, Path] = {}

    def settings(name: str) -> JsonDict:
        if (path := source.file(name)) is None:
            return {}
        files[name] = path
        return read_json(path)

    if (path := source.file(MODULES)) is None:
        return None
    files[MODULES] = path
    try:
        listed = [(entry["type"], entry["path"]) for entry in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{path} is no list of modules ({first_line(error)}). Copy the model again.") from None
    kinds = [kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind for kind, _ in listed]
    if kinds == ["Transformer"]:  # a reranker
        return None
    for number, (kind, (_, folder)) in enumerate(zip(kinds, listed, strict=True)):
        is_usual = kind in (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(number, 2)]
        if not is_usual or Path(folder).name != folder or folder == ".." or bool(folder) != bool(number):
            raise UnknownModuleError(source.name, f"the module {kind} in the folder {folder!r}")

    if not (pooling := settings(f"{listed[1][1]}/{CONFIG}")):
        raise UsageError(f"{source.name} lacks {listed[1][1]}/{CONFIG}, which says how it pools. Copy the model again.")
    flagged = [mode for mode, (_, flag) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = np.atleast_1d(pooling.get("pooling_mode") or flagged or "mean").tolist()
    for mode in set(modes) - _POOLINGS.keys():
        raise UnknownModuleError(source.name, f"the pooling {mode!r}")

    steps: list[Any] = []
    for kind, (_, folder) in zip(kinds[2:], listed[2:], strict=True):
        own = settings(f"{folder}/{CONFIG}")
        activation = own.get("activation_function", "Tanh").rpartition(".")[2]
        is_on_vector = {own.get(f"module_{side}_name") or _VECTOR for side in ("input", "output")} == {_VECTOR}
        if not is_on_vector or own.get("use_residual") or activation not in _ACTIVATIONS:
            raise UnknownModuleError(source.name, f"the module {kind} with the settings {own}")
        if kind == "Dense":
            arrays = {name: x.astype(np.float32) for name, x in read_arrays(source, f"{folder}/").items()}
            name = next(x for x in (f"{folder}/{WEIGHTS}", f"{folder}/pytorch_model.bin") if source.file(x))
            files[name] = Path(source.file(name) or name)
            steps.append(Dense(arrays["linear.weight"], arrays.get("linear.bias", 0), activation))
        else:
            steps.append(normalize)
    general = settings(SETTINGS)
    return SentenceModules(
        poolings=tuple(_POOLINGS[mode][0] for mode in modes),
        pools_prompt=pooling.get("include_prompt", True),
        steps=tuple(steps),
        most_features=general.get("truncate_dim"),
        lowers_case=settings(ENCODER_SETTINGS).get("do_lower_case", False),
        prompts=general.get("prompts") or {},
        default_prompt_name=general.get("default_prompt_name"),
        similarity=general.get("similarity_fn_name") or "cosine",
        files=files,
    )

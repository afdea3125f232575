"""What a sentence-transformers folder adds to its model: an embedder's modules, or a cross-encoder's settings."""

import dataclasses
import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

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
_OLDER_TYPES = ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The settings of its Transformer module that we follow, or that change no result. Any other must be empty.
_UNDERSTOOD = {
    "max_seq_length",
    "do_lower_case",
    "unpad_inputs",
    "transformer_task",
    "modality_config",
    "module_output_name",
}


class UnknownModuleError(UsageError):
    def __init__(self, origin: str, module: str) -> None:
        super().__init__(f"{origin} has {module}, which only sentence-transformers can run. Use it there.")
        self.module = module


@dataclasses.dataclass(frozen=True)
class Dense:
    weight: np.ndarray
    bias: np.ndarray
    activation: str

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return _ACTIVATIONS[self.activation](self.weight @ vector + self.bias)


def normalize(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


@dataclasses.dataclass(frozen=True)
class CrossEncoder:
    """The defaults are for a folder that declares nothing."""

    activation: str = "Identity"
    prompt: str = ""  # before a pair's first text
    lowers_case: bool = False
    max_length: int | None = None
    files: Mapping[str, Path] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        return f"the activation {self.activation}{' and a prompt' * bool(self.prompt)}"

    def activated(self, logits: np.ndarray) -> np.ndarray:
        return _ACTIVATIONS[self.activation](logits)

    def write(self, folder: Path, max_length: int | None) -> None:
        """Into a model's folder."""
        if self.files:
            _copy(self.files, folder, max_length)
        declared = {"sentence_transformers": {"activation_fn": f"torch.nn.{self.activation}"}}
        write_json(folder / CONFIG, read_json(folder / CONFIG) | declared)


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
    max_length: int | None = None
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

    def write(self, folder: Path, max_length: int | None) -> None:
        _copy(self.files, folder, max_length)


def _copy(files: Mapping[str, Path], folder: Path, max_length: int | None) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)
    settings = read_json(folder / ENCODER_SETTINGS) if ENCODER_SETTINGS in files else {}
    write_json(folder / ENCODER_SETTINGS, settings | {"max_seq_length": max_length})


class _Folder:
    """Notes which files were read, so that they can be copied."""

    def __init__(self, source: Source) -> None:
        self.source, self.files, self.modules = source, dict[str, Path](), list[tuple[str, str]]()
        if (path := source.file(MODULES)) is not None:
            self.files[MODULES] = path
            try:
                listed = [(entry["type"], entry["path"]) for entry in json.loads(path.read_bytes())]
            except (ValueError, TypeError, KeyError) as error:
                raise UsageError(f"{path} is no list of modules ({first_line(error)}). Copy the model again.") from None
            self.modules = [(re.sub(r"^sentence_transformers\.(.*\.)?", "", kind), x) for kind, x in listed]

    def settings(self, name: str, *older_names: str) -> JsonDict:
        if (path := next(filter(None, map(self.source.file, (name, *older_names))), None)) is None:
            return {}
        self.files[name] = path
        return read_json(path)

    def transformer(self, task: str) -> JsonDict:
        own = self.settings(ENCODER_SETTINGS, *(f"sentence_{name}_config.json" for name in _OLDER_TYPES))
        unknown = [key for key, value in own.items() if value and key not in _UNDERSTOOD]
        unknown += ["transformer_task"] * (own.get("transformer_task", task) != task)
        text = {"method": "forward", "method_output_name": "last_hidden_state" if "feature" in task else "logits"}
        unknown += ["modality_config"] * (own.get("modality_config", {"text": text}) != {"text": text})
        for key in unknown:
            raise UnknownModuleError(self.source.name, f"the setting {key}={own[key]!r:.80}")
        return own


def read_cross_encoder(source: Source) -> CrossEncoder | None:
    """For a sequence classifier. None if it is not one of sentence-transformers."""
    folder, config = _Folder(source), read_json(source.file(CONFIG) or Path(source.name, CONFIG))
    general = folder.settings(SETTINGS) if folder.modules else {}
    is_its_own = general.get("model_type") == "CrossEncoder"  # otherwise it reads none of these files
    declared = (
        is_its_own and general.get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    if not (is_its_own or any(declared)):
        return None
    usual = "torch.nn.Sigmoid" if len(config.get("id2label") or "01") == 1 else "torch.nn.Identity"
    path = str(next(filter(None, declared), usual))
    if not path.startswith("torch.") or (activation := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise UnknownModuleError(source.name, f"the activation {path}")
    if not is_its_own:
        return CrossEncoder(activation)
    for kind, _ in folder.modules[1:]:
        raise UnknownModuleError(source.name, f"the module {kind}")
    own = folder.transformer("sequence-classification")
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    return CrossEncoder(activation, prompt, own.get("do_lower_case", False), own.get("max_seq_length"), folder.files)


def pools_by_first_token(source: Source) -> bool:
    folder = _Folder(source)
    poolings = (folder.settings(f"{path}/{CONFIG}") for kind, path in folder.modules if kind == "Pooling")
    return any("cls" in _modes(pooling) for pooling in poolings)


def _modes(pooling: JsonDict) -> list[str]:
    flagged = [mode for mode, (_, flag) in _POOLINGS.items() if pooling.get(f"pooling_mode_{flag}")]
    return np.atleast_1d(pooling.get("pooling_mode") or flagged or "mean").tolist()


def read_sentence_modules(source: Source) -> SentenceModules | None:
    read = _Folder(source)
    files, settings, listed, kinds = read.files, read.settings, read.modules, [kind for kind, _ in read.modules]
    if kinds in ([], ["Transformer"]):
        return None
    for number, (kind, (_, folder)) in enumerate(zip(kinds, listed, strict=True)):
        is_usual = kind in (("Transformer",), ("Pooling",), ("Dense", "Normalize"))[min(number, 2)]
        if not is_usual or Path(folder).name != folder or folder == ".." or bool(folder) != bool(number):
            raise UnknownModuleError(source.name, f"the module {kind} in the folder {folder!r}")

    if not (pooling := settings(f"{listed[1][1]}/{CONFIG}")):
        raise UsageError(f"{source.name} lacks {listed[1][1]}/{CONFIG}, which says how it pools. Copy the model again.")
    modes = _modes(pooling)
    for mode in set(modes) - _POOLINGS.keys():
        raise UnknownModuleError(source.name, f"the pooling {mode!r}")

    steps: list[Callable[[np.ndarray], np.ndarray]] = []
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
            weight = arrays["linear.weight"]
            steps.append(Dense(weight, arrays.get("linear.bias", np.zeros(len(weight), np.float32)), activation))
        else:
            steps.append(normalize)
    general, encoder = settings(SETTINGS), read.transformer("feature-extraction")
    return SentenceModules(
        poolings=tuple(_POOLINGS[mode][0] for mode in modes),
        pools_prompt=pooling.get("include_prompt", True),
        steps=tuple(steps),
        most_features=general.get("truncate_dim"),
        lowers_case=encoder.get("do_lower_case", False),
        max_length=encoder.get("max_seq_length"),
        prompts=general.get("prompts") or {},
        default_prompt_name=general.get("default_prompt_name"),
        similarity=general.get("similarity_fn_name") or "cosine",
        files=files,
    )

"""LoRA adapters in PEFT's format: merging one into its base model's tensors, and laying out one of ours."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Tensors = dict[str, np.ndarray]

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_TASK_TYPES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
    "FEATURE_EXTRACTION": "Model",
}
# Settings that are followed here, or that leave the merged weights alone. Any other must be off.
_UNDERSTOOD = re.compile(
    r"r|lora_alpha|use_rslora|(rank|alpha)_pattern|(target|exclude)_modules|layers_(to_transform|pattern)|"
    r"modules_to_save|bias|lora_dropout|init_lora_weights|eva_config|(peft|task)_type|peft_version|auto_mapping|"
    r"base_model_name_or_path|revision|inference_mode|megatron_core|qalora_group_size|runtime_config"
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to start. The others change its weights.


def check_settings(settings: JsonDict, origin: str) -> None:
    unknown = {key: value for key, value in settings.items() if value and not _UNDERSTOOD.fullmatch(key)}
    for key, allowed in (("init_lora_weights", _KEEP_THE_BASE), ("peft_type", ("LORA",))):
        unknown |= {} if settings.get(key, allowed[0]) in allowed else {key: settings[key]}
    for key, value in reversed(unknown.items()):
        raise UsageError(f"{origin} is no plain LoRA adapter: its {key} is {value!r}. Merge it in PEFT first.")
    if not (isinstance(base := settings.get("base_model_name_or_path"), str) and base):
        raise UsageError(f"{origin} names no base model. Set base_model_name_or_path in its {ADAPTER_CONFIG}.")


def adapted_config(base: JsonDict, settings: JsonDict, adapter: Tensors) -> JsonDict:
    """An adapter may bring a head that its base model lacks. It has no names for that head's labels."""
    own = (base.get("architectures") or [f"{base['model_type'].title()}Model"])[0]
    head, config = _TASK_TYPES.get(settings.get("task_type") or "", "Model"), dict(base)
    if name := (settings.get("auto_mapping") or {}).get("base_model_class"):
        config["architectures"] = [name]
    elif head != "Model":
        config["architectures"] = [re.sub(r"(For[A-Z]\w*|Model)$", "", own) + head]
    outputs = [x for name, x in adapter.items() if re.search(r"\.classifier(\.out_proj)?\.weight$", name)]
    if outputs and config.get("architectures", [own])[0].endswith("Classification"):
        count = base.get("num_labels") or len(base.get("id2label") or "01")
        if config.get("architectures", [own]) != [own] or len(outputs[0]) != count:
            labels = {str(number): f"LABEL_{number}" for number in range(len(outputs[0]))}
            config = {key: x for key, x in config.items() if key not in ("num_labels", "label2id", "problem_type")}
            config["id2label"] = labels
    return config


def merged(base: Tensors, settings: JsonDict, adapter: Tensors, origin: str) -> Tensors:
    arrays, factors = dict(base), dict[tuple[str, bool], Tensors]()
    for name, array in adapter.items():
        name = name.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if match := _FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = array.astype(np.float32)
        elif ".lora_" in name:
            raise UsageError(f"{origin} has the tensor {name}, which plain LoRA has not. Merge it in PEFT first.")
        else:
            arrays[_in_base(name, base) or name] = array
    for (module, is_table), own in factors.items():
        name = _in_base(f"{module}.weight", arrays) or _in_base(f"{module}.kernel", arrays)
        if not name or len(own) < 2:
            raise UsageError(f"{origin} adapts {module}, which it or its base model lacks. Check the base's name.")
        alphas = settings.get("alpha_pattern") or {}
        alpha = next((x for key, x in alphas.items() if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        scale = (alpha or settings.get("lora_alpha", 8)) / len(own["A"]) ** (0.5 if settings.get("use_rslora") else 1)
        change = np.float32(scale) * own["B"] @ own["A"]
        change = change.T if is_table or name.endswith(".kernel") else change
        if change.shape != arrays[name].shape:
            raise UsageError(
                f"{module} is {change.shape} in {origin} and {arrays[name].shape} in its base. Check the base's name."
            )
        arrays[name] = arrays[name].astype(np.float32) + change
    return arrays


def _in_base(name: str, base: Iterable[str]) -> str:
    """Only a model with a head has its encoder's name in front, and the two files may differ in that."""
    ends = (name, name.partition(".")[2])
    found = [x for x in base if x == name] or [x for x in base if x in ends or x.partition(".")[2] == name]
    return found[0] if len(found) == 1 else ""


def laid_out(
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]], heads: Tensors, rank: int, alpha: float, base: str, kind: str
) -> tuple[JsonDict, Tensors]:
    """An adapter's config and tensors.

    Args:
        factors: Each adapted module's A, `[rank, inputs]`, and B. Modules that were joined have a multiple of the rank.
        heads: The tensors of the modules that are stored whole.
        base: The base model's folder.
        kind: The name of its class.
    """
    tensors, wider = dict(heads), {name: len(a) for name, (a, _) in factors.items() if len(a) != rank}
    for module, (a, b) in factors.items():
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    whole = {re.sub(r"\.(dense|out_proj|norm)$", "", name.rpartition(".")[0] or name) for name in heads}
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": next((task for task, ending in _TASK_TYPES.items() if kind.endswith(ending)), None),
        "base_model_name_or_path": base,
        "auto_mapping": {"base_model_class": kind, "parent_library": "transformers"},
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": wider,
        "alpha_pattern": {name: alpha * own / rank for name, own in wider.items()},
        "target_modules": sorted(factors),
        "modules_to_save": sorted(whole) or None,
        "inference_mode": True,
    }
    return settings, {_PREFIX + name: array for name, array in tensors.items()}

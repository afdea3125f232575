"""LoRA adapters in PEFT's format: merging one into its base model's tensors, and laying out one of ours."""

import re
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from longformer_jax.errors import UsageError
from longformer_jax.files import JsonDict

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

Tensors = dict[str, np.ndarray]

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_NEW_ROWS = ".token_adapter.trainable_tokens_delta"
_WORDS = re.compile(r"(^|\.)(word_embeddings|tok_embeddings|shared|embed_tokens)\.weight$")
_ENCODER = re.compile(r"^(bert|roberta|distilbert|electra|mpnet|longformer|led|model)\.")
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
    r"base_model_name_or_path|revision|inference_mode|megatron_core|qalora_group_size|runtime_config|"
    r"trainable_token_indices"
)
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of the ways to start. The others change its weights.


def check_settings(settings: JsonDict, origin: str) -> None:
    unknown = {key: value for key, value in settings.items() if value and not _UNDERSTOOD.fullmatch(key)}
    for key, allowed in (("init_lora_weights", _KEEP_THE_BASE), ("peft_type", ("LORA",))):
        unknown |= {} if settings.get(key, allowed[0]) in allowed else {key: settings[key]}
    for key, value in reversed(unknown.items()):
        raise UsageError(f"{origin} is no plain LoRA adapter: its {key} is {value!r}. Merge it in PEFT first.")


def adapted_config(base: JsonDict, settings: JsonDict, adapter: Tensors, names_its_labels: bool) -> JsonDict:
    """An adapter may bring tokens, and a head that its base lacks. Only a config beside it names that head's labels."""
    own = (base.get("architectures") or [f"{base['model_type'].title()}Model"])[0]
    head, config = _TASK_TYPES.get(settings.get("task_type") or "", "Model"), dict(base)
    if name := (settings.get("auto_mapping") or {}).get("base_model_class"):
        config["architectures"] = [name]
    elif head != "Model":
        config["architectures"] = [re.sub(r"(For[A-Z]\w*|Model)$", "", own) + head]
    outputs = [x for name, x in adapter.items() if re.search(r"\.classifier(\.out_proj)?\.weight$", name)]
    if outputs and config.get("architectures", [own])[0].endswith("Classification"):
        count = base.get("num_labels") or len(base.get("id2label") or "01")
        if (config.get("architectures", [own]) != [own] and not names_its_labels) or len(outputs[0]) != count:
            labels = {str(number): f"LABEL_{number}" for number in range(len(outputs[0]))}
            config = {key: x for key, x in config.items() if key not in ("num_labels", "label2id", "problem_type")}
            config["id2label"] = labels
    tables = [len(x) for name, x in adapter.items() if _WORDS.search(_plain(name))]
    return config | ({"vocab_size": tables[0]} if tables else {})


def merged(base: Tensors, settings: JsonDict, adapter: Tensors, origin: str, record: Mapping[str, str]) -> Tensors:
    """`record` may have the checksum of the base that it was trained on."""
    if "base_weights" in record and record["base_weights"] != adapted_checksum(base, adapter):
        raise UsageError(f"{origin} was trained on other weights than its base model's. Check the base's name.")
    arrays, factors, new_rows = {_plain(x): y for x, y in base.items()}, dict[tuple[str, bool], Tensors](), {}
    for name, array in adapter.items():
        name = _plain(name)
        if match := _FACTOR.fullmatch(name):
            factors.setdefault((match[1], bool(match[2])), {})[match[3]] = array.astype(np.float32)
        elif ".lora_" in name:
            raise UsageError(f"{origin} has the tensor {name}, which plain LoRA has not. Merge it in PEFT first.")
        elif name.endswith(_NEW_ROWS):
            new_rows[name.removesuffix(_NEW_ROWS)] = array
        else:
            arrays[_in_base(name, arrays) or name] = array
    for module, rows in new_rows.items():
        given, name = settings.get("trainable_token_indices") or [], _in_base(f"{module}.weight", arrays)
        ids = next((x for key, x in given.items() if module.endswith(key)), []) if isinstance(given, dict) else given
        if not name or len(ids) != len(rows) or max(ids) >= len(arrays[name]):
            raise UsageError(
                f"{origin} trains tokens that its base model lacks. Save it with save_embedding_layers=True."
            )
        arrays[name] = arrays[name].astype(np.float32)
        arrays[name][ids] = rows
    if (bias := arrays.get("final_logits_bias")) is not None:  # a buffer, which PEFT does not save
        size = max(len(x) for name, x in arrays.items() if _WORDS.search(name))
        arrays["final_logits_bias"] = np.pad(bias, ((0, 0), (0, max(0, size - bias.shape[1]))))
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


def adapted_checksum(base: Tensors, adapter: Tensors) -> str:
    """Of the base's weights to which the adapter adds. Its other tensors, such as a head, may differ."""
    modules = sorted({match[1] for name in adapter if (match := _FACTOR.fullmatch(_plain(name)))})
    names = (_in_base(f"{x}.weight", base) or _in_base(f"{x}.kernel", base) for x in modules)
    return str(sum(zlib.crc32(np.ascontiguousarray(base[name], np.float32).data) for name in names if name))


def _plain(name: str) -> str:
    """Without PEFT's wrappers, and with today's names for a norm's tensors."""
    name = re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name.removeprefix(_PREFIX))
    return re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))


def _in_base(name: str, base: Iterable[str]) -> str:
    """Only a model with a head has its encoder's name in front, and the two files may differ in that."""
    ends = (name, name.partition(".")[2])
    found = [x for x in base if x == name] or [x for x in base if x in ends or x.partition(".")[2] == name]
    found = found or [x for x in base if _ENCODER.sub("", x) == _ENCODER.sub("", name)]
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
    settings: JsonDict = {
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

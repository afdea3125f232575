"""What a run or a model had, where its release did not record it. tests/formats has what each release stored."""

from typing import NamedTuple

from longformer_jax.files import Json, JsonDict


class Migration(NamedTuple):
    """The values in a format version of what the next one began to record."""

    run_keys: JsonDict  # of a work directory's config.json, dotted
    task_settings: JsonDict  # of a model's task.json


FROM_VERSION_1 = Migration({"residual_dtype": "float32", "data.split_special_tokens": True}, {"pairs": False})
FROM_VERSION_2 = Migration(
    {"data.pack": False, "data.split_special_tokens": None, "eval.passages": False, "data.truncate": True},
    {"token_types": True, "truncation_side": "right", "balanced_metric": False},
)

# A resumed run keeps its own values of these. In its config, None stands for them.
RUNS_OWN_KEYS = tuple(FROM_VERSION_1.run_keys | FROM_VERSION_2.run_keys)
RUNS_OWN_SETTINGS = tuple(FROM_VERSION_1.task_settings | FROM_VERSION_2.task_settings)


def unrecorded_keys(config: Json) -> JsonDict:
    """A run of version 1 is known by having no eval_fingerprint."""
    return FROM_VERSION_2.run_keys | ({} if "eval_fingerprint" in config else FROM_VERSION_1.run_keys)


def task_settings(stored: JsonDict) -> JsonDict:
    return FROM_VERSION_1.task_settings | FROM_VERSION_2.task_settings | stored

"""Makes a short model's tensors long. The names are canonical, as in `names` or `led_names`."""

import re
from collections.abc import Mapping

import numpy as np

POSITION_METHODS = ("copy", "interpolate", "random")


def lengthen_positions(rows: np.ndarray, length: int, method: str, spread: float, seed: int) -> np.ndarray:
    """`length` position rows from the source's, which come without their reserved rows."""
    if method == "copy":
        return rows[np.arange(length) % len(rows)]
    if method == "interpolate":
        places = np.linspace(0, len(rows) - 1, length)
        below, share = places.astype(int), (places % 1)[:, None].astype(np.float32)
        return (1 - share) * rows[below] + share * rows[np.minimum(below + 1, len(rows) - 1)]
    new = np.random.default_rng(seed).standard_normal((max(0, length - len(rows)), rows.shape[1]), np.float32)
    return np.concatenate([rows[:length], spread * new])


def global_copies(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Global projections that start as the local ones."""
    matches = (
        re.fullmatch(r"(.*\.(?:self|longformer_self_attn)\.(?:query|key|value))(\.weight|\.bias)", name)
        for name in arrays
    )
    return {f"{match[1]}_global{match[2]}": arrays[match[0]] for match in matches if match}


def second_level(
    arrays: Mapping[str, np.ndarray], attention: str, own_projections: bool, pool_weights: int
) -> dict[str, np.ndarray]:
    """Poolingformer's tensors for the layer whose attention is so named. With values of zero, it adds nothing yet."""
    new: dict[str, np.ndarray] = {}
    size = len(arrays[f"{attention}.query.bias"])
    if own_projections:
        for part in ("weight", "bias"):
            new |= {f"{name}.{part}": arrays[f"{attention}.{name}.{part}"] for name in ("query", "key")}
            new[f"value.{part}"] = np.zeros_like(new[f"key.{part}"])
    if pool_weights:  # zeros weigh a pool's tokens equally
        new |= {f"{name}_pool.weight": np.zeros((pool_weights, size), np.float32) for name in ("key", "value")}
    return {f"{attention}.pooled.{name}": array for name, array in new.items()}

"""Where a converted model's positions start again: from its tokenizer and, for a stored model, its table."""

import numpy as np
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from longformer_jax.files import Json, JsonDict
from longformer_jax.layers.plan import Restarts
from longformer_jax.models.longformer.names import NAMES, POSITIONS
from longformer_jax.weights.folder import WEIGHTS, Source

# After which it is best to start again, then next best, and so on. A name seldom spans any of them.
_BREAKS = (
    (*".!?\u3002\uff01\uff1f\u0964\u061f", '."', '?"', '!"', ".\u201d", ".)"),
    (*",;:\n\uff0c\u3001\uff1b\u060c", ',"'),
    ("that", "was", "is", "to", "in", "with", "a"),
)
_ABBREVIATIONS = (*map(chr, range(ord("A"), ord("Z") + 1)), "Mr", "Mrs", "Ms", "Dr", "St", "Prof", "Gen", "Mt")


def restarts_for(tokenizer: Tokenizer | None, first: int, end: int) -> Restarts | None:
    """Into the position rows from `first` to below `end`. None if those are too few."""

    def ids_of(texts: tuple[str, ...]) -> tuple[int, ...]:
        if tokenizer is None:
            return ()
        samples = (
            (x, tokenizer.encode(f"{before}{x}", add_special_tokens=False).ids)
            for x in texts
            for before in ("", "x", "x ")
        )
        return tuple(sorted({ids[-1] for x, ids in samples if ids and _is(tokenizer.decode(ids[-1:]), x)}))

    return (
        Restarts(first, end, tuple(map(ids_of, _BREAKS)), ids_of(_ABBREVIATIONS))
        if end - first >= Restarts.FEWEST
        else None
    )


def with_restarts(stored: Json, source: Source) -> JsonDict:
    """The migration from format version 2. Training since the conversion shows in rows that are no longer copies."""
    is_earlier = stored.get("format_version") == 2 and "auto_map" not in stored
    if not (is_earlier and stored.get("dense_length") and (path := source.file(WEIGHTS))):
        return dict(stored)
    try:
        with safe_open(path, "numpy") as file:
            names = (x for x in (POSITIONS, NAMES.prefix + POSITIONS) if x in file.keys())  # noqa: SIM118
            rows = [file.get_tensor(name)[stored["pad_token_id"] + 1 :] for name in names]
    except SafetensorError:  # opening the weights says so
        return dict(stored)
    first, end = repeated_rows(rows[0]) if rows else (0, 0)
    if not first:  # the user asked for another method than "inner"
        return dict(stored)
    tokenizer = Tokenizer.from_file(str(path)) if (path := source.file("tokenizer.json")) else None
    return {**stored, "restarts": restarts_for(tokenizer, first, end)}


def repeated_rows(table: np.ndarray) -> tuple[int, int]:
    """The stretch of its first rows that a converted table repeats, or nothing. It ends a row before the repeats."""
    seen: dict[bytes, int] = {}
    for number, row in enumerate(table):
        if (first := seen.setdefault(row.tobytes(), number)) != number:
            return first, number - 1
    return 0, 0


def _is(decoded: str, text: str) -> bool:
    return decoded.strip(" ").casefold() == text.casefold()

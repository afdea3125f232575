"""The kinds of call that a traced program makes of the op. A kernel is compiled for each, and so is checked on each."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from longformer_jax.attention.call import Operands, Settings, TokenArrays
from longformer_jax.attention.sharding import sequence_parts

_MARK = "attend-"


class CallKind(NamedTuple):
    backend: str
    dtype: str
    head_dim: int
    features: tuple[str, ...] = ()  # in alphabetical order

    @classmethod
    def of(cls, backend: str, settings: Settings, operands: Operands, arrays: TokenArrays) -> "CallKind":
        band, is_split = settings.band, sequence_parts(operands.query) > 1
        slots = 0 if arrays.global_indices is None else arrays.global_indices.shape[1]
        has_rows = settings.global_rows and not is_split
        features = {
            "bias": operands.bias is not None,
            "causal": band.causal,
            "dilation": max(band.dilation) > 1,
            "dropout": arrays.dropout_seeds is not None,
            "global_keys": slots > 0 and not has_rows,
            "globals": slots > 0 and has_rows,
            "many_slots": slots > 64,  # more than one tile of them
            "offset": settings.query_start > 0 or is_split,  # the queries are not the first keys
            "padding": arrays.attention_mask is not None or arrays.segment_ids is not None or is_split,
            "relative": operands.relative is not None,
            "several_slots": 8 < slots <= 64,
            # Whether the band or the sequence ends inside a tile. A table of distances holds the band's ends.
            "uneven": any(
                n % 64 for n in (operands.key.shape[1], *(() if operands.relative else (band.left, band.right)))
            ),
        }
        query = operands.query
        return cls(backend, query.dtype.name, query.shape[3], tuple(name for name, on in features.items() if on))

    @classmethod
    def parse(cls, name: str) -> "CallKind":
        backend, dtype, head_dim, *features = name.removeprefix(_MARK).split("-")
        return cls(backend, dtype, int(head_dim), tuple(features))

    @property
    def name(self) -> str:
        """The call's named scope. Unlike a note taken while tracing, that survives in JAX's caches."""
        return _MARK + "-".join((self.backend, self.dtype, str(self.head_dim), *self.features))

    def __str__(self) -> str:
        return ", ".join((self.dtype, f"head size {self.head_dim}", *self.features)).replace("_", " ")


def kinds_in(jaxpr: Any) -> set[CallKind]:
    return {CallKind.parse(name) for name in set(_marks(jaxpr, set()))}


def _marks(jaxpr: Any, seen: set[int]) -> Iterator[str]:
    for equation in jaxpr.eqns:
        if found := re.findall(rf"\b{_MARK}[\w-]+", str(equation.source_info.name_stack)):
            yield from found
            continue
        for inner in jaxprs_in_params(equation.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from _marks(inner, seen)

"""What a benchmark gives: lines to read, and targets."""

import operator
from collections.abc import Iterator
from typing import Literal, NamedTuple

_RELATIONS = {"at least": operator.ge, "at most": operator.le, "above": operator.gt}


class Target(NamedTuple):
    """One whose figure is missing is not met."""

    what: str
    measured: float | None
    relation: Literal["at least", "at most", "above"]
    bound: float

    @property
    def met(self) -> bool:
        return self.measured is not None and bool(_RELATIONS[self.relation](self.measured, self.bound))

    def __str__(self) -> str:
        figure = "not measured" if self.measured is None else f"{self.measured:.4g}"
        return f"{self.what}: {figure}, {self.relation} {self.bound:.4g}: {'met' if self.met else 'MISSED'}"


Findings = Iterator[Target | str]

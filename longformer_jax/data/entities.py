"""Between a tag for each word and the entities that the tags mark."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

OUTSIDE = "O"

_PREFIXED = re.compile(r"([BIESLU])(?:[-_](.+))?")
_SPELLINGS = (r"(?P<mark>[bieslu])[-_](?P<label>.+)", r"(?P<label>.+)[-_](?P<mark>[bieslu])")


class Entity(NamedTuple):
    label: str
    start: int
    end: int  # excluded


def marks_entities(tag: str) -> bool:
    """Whether it belongs to IOB, BIOES or BILOU."""
    return tag in (OUTSIDE, "B", "I") or bool(len(tag) > 1 and _PREFIXED.fullmatch(tag))


def usual_spellings(tags: Collection[str]) -> dict[str, str]:
    """For a whole tag set, since `b-per` or `PER-B` by itself may be a part of speech."""
    for pattern in _SPELLINGS:
        matches = {tag: re.fullmatch(f"{pattern}|(?P<alone>[bio])", tag, re.IGNORECASE) for tag in tags}
        usual = {
            tag: x["alone"].upper() if x["alone"] else f"{x['mark'].upper()}-{x['label']}"
            for tag, x in matches.items()
            if x
        }
        if len(usual) == len(matches):
            return usual
    return {tag: OUTSIDE if tag == OUTSIDE.lower() and OUTSIDE not in tags else tag for tag in tags}


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """As the CoNLL script does: an I- tag that continues nothing starts an entity. Any other tag is one by itself."""
    entities: list[Entity] = []
    open_at = -1  # where the last entity may go on
    for number, tag in [pair for pair in enumerate(tags) if pair[1] != OUTSIDE]:
        match = _PREFIXED.fullmatch(tag) if marks_entities(tag) else None
        prefix, label = (match[1], match[2] or "") if match else ("S", tag)
        if number == open_at and prefix in "IEL" and label == entities[-1].label:
            entities[-1] = Entity(label, entities[-1].start, number + 1)
        else:
            entities.append(Entity(label, number, number + 1))
        open_at = number + 1 if prefix in "BI" else -1
    return entities


def as_bio(tags: Sequence[str]) -> list[str]:
    """The same entities, each starting with B-, so that joining sentences joins none."""
    rewritten = list(tags)
    for label, start, end in find_entities(tags):
        if marks_entities(tags[start]):
            rewritten[start:end] = [f"{prefix}-{label}" if label else prefix for prefix in "B".ljust(end - start, "I")]
    return rewritten

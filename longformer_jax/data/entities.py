"""Between a tag for each word and the entities that the tags mark, in any scheme."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from longformer_jax.data.examples import Example
from longformer_jax.data.labels import LabelNumbers, label_name
from longformer_jax.errors import UsageError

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


def check_one_tag(tag: str, place: str) -> None:
    if (
        len(parts := re.split(r"\s*[,;|/+ ]\s*", tag)) > 1
        and all(map(marks_entities, parts))
        and len(max(parts, key=len)) > 2
    ):
        raise UsageError(f"{place} has the tags {tag[:80]!r} for one word. Keep one of them.")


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


class Scheme:
    """How a model's labels mark entities: IO, IOB1, IOB2, BIOES or BILOU. Beside an O, a bare PER is an I-PER."""

    def __init__(self, names: Sequence[str]) -> None:
        self._labels, spelled = LabelNumbers(names), usual_spellings(names)
        self.has_entities = OUTSIDE in spelled.values()
        self.usual = [self._prefixed(spelled[name]) for name in names]  # each label, in the usual spelling
        self._by_usual = LabelNumbers(self.usual)
        self.kinds = {entity.label.casefold() for name in self.usual for entity in find_entities([name])}

    def entities_in(self, tags: Sequence[str], place: str) -> list[Entity]:
        """Of a file's tags, which may be in another scheme. Their labels are spelled as the model's."""
        distinct = {*tags}
        spelled = usual_spellings(distinct | {OUTSIDE}) if self.has_entities else {}
        usual = {
            tag: self.usual[self._labels.of(tag, place)]
            if tag in self._labels or not self.has_entities
            else self._prefixed(spelled[tag])
            for tag in distinct
        }
        return [self.known(entity, place) for entity in find_entities([usual[tag] for tag in tags])]

    def known(self, entity: Entity, place: str) -> Entity:
        if not self.has_entities and entity.label in self._labels:
            return entity
        return entity._replace(label=find_entities([self.usual[self._number("BISULE", entity.label, place)]])[0].label)

    def numbers(self, tags: Sequence[str], place: str) -> list[int]:
        """The labels that say in this scheme what a file's tags say."""
        is_as_written = not self.has_entities or not all(map(marks_entities, tags))
        if is_as_written and (not self.has_entities or all(tag in self._labels for tag in tags)):
            return [self._labels.of(tag, place) for tag in tags]
        return self.marking(self.entities_in(tags, place), len(tags), place)

    def marking(self, entities: Sequence[Entity], count: int, place: str) -> list[int]:
        """For `count` words."""
        numbers = [self._by_usual.of(OUTSIDE, place)] * count
        for label, start, end in entities:
            choices = ["SUBIEL"] if end == start + 1 else ["BI", *["I"] * (end - start - 2), "ELI"]
            numbers[start:end] = [self._number(f"{marks}BSU", label, place) for marks in choices]
        return numbers

    def _number(self, marks: str, label: str, place: str) -> int:
        """Of the first of these marks that the model has for this label."""
        names = [f"{mark}-{label}" if label else mark for mark in marks]
        return self._by_usual.of(next((name for name in names if name in self._by_usual), label or names[0]), place)

    def _prefixed(self, tag: str) -> str:
        return f"I-{tag}" if self.has_entities and not marks_entities(tag) else tag


def read_spans(given: Sequence[object], example: Example) -> tuple[Entity, ...]:
    """Entities by their characters: dicts as `predict` writes them, or lists of a start, an end and a label."""
    place, text, entities = example.place, example.written or example.document, []
    for span in given:
        if isinstance(span, list | tuple) and len(span) == 3:
            span = dict(zip(("start", "end", "label"), span, strict=True))
        fields = span if isinstance(span, dict) else {}
        start, end = fields.get("start"), fields.get("end")
        label = label_name(next((fields[x] for x in ("label", "entity_group", "type") if x in fields), None), place)
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= len(text) and label):
            raise UsageError(f"{place} has the entity {span!r:.80}. Give its label, and its start and end in the text.")
        if (found := text[start:end]).strip() != str(fields.get("text", found)).strip() or found.isspace():
            raise UsageError(f"{place} has {found[:60]!r} at the entity {span!r:.80}. Count its offsets in characters.")
        start, end = end - len(found.lstrip()), start + len(found.rstrip())
        shifts = [text.count("\r\n", 0, at) if example.written else 0 for at in (start, end)]
        entities.append(Entity(label, start - shifts[0], end - shifts[1]))
    entities = sorted({*entities}, key=lambda entity: (entity.start, entity.end, entity.label))
    for one, other in itertools.pairwise(entities):
        if other.start < one.end:
            raise UsageError(f"{place} has two entities at character {other.start}, and a word has one tag. Keep one.")
    return tuple(entities)

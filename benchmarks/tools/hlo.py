"""Reads the text of a program compiled for a GPU: what each launch moves through memory, and what it multiplies."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)
_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": 2}  # these write in place


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def bytes(self) -> int:
        return self.elements * max(1, int((re.findall(r"\d+", self.dtype) or [8])[0]) // 8)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.sizes)}"


class Launch(NamedTuple):
    kind: str  # "matmul", "kernel" (one of ours) or "fusion" (anything else)
    source: str
    runs: int  # in one call of the program
    bytes: int
    made: list[Shape]  # the new arrays, without those that it changes in place
    flops: int = 0
    dtype: str = ""  # of a matmul's factors


class _Instruction(NamedTuple):
    shapes: list[Shape]
    opcode: str
    operands: list[str]
    attributes: str

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


def launches(text: str) -> list[Launch]:
    return list(_Module(text).launches())


class _Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, _Instruction]] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self.computations["" if is_entry else name] = {
                name: _Instruction(_shapes(shapes), opcode, re.findall(r"%([\w.-]+)", operands) or [operands], rest)
                for name, shapes, opcode, operands, rest in _INSTRUCTION.findall(body)
            }
        files = dict(re.findall(r'^(\d+) "(.*)"', text.partition("FunctionNames")[0], re.MULTILINE))
        lines = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.MULTILINE)
        places = {number: f"{PurePath(files[file]).name}:{line}" for number, file, line in lines}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.MULTILINE)
        self.frames = {int(number): (places[place], int(parent) - 1) for number, place, parent in frames}

    def launches(self, name: str = "", runs: int = 1) -> Iterator[Launch]:
        own = self.computations[name]
        for instruction in own.values():
            if instruction.opcode == "while":
                trips = int(instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
                yield from self.launches(instruction.attribute(r"body=%([\w.-]+)"), runs * trips)
            elif instruction.opcode in ("call", "conditional", "async-start"):
                for called in re.findall(r"%([\w.-]+)", instruction.attributes.partition("control-pred")[0]):
                    yield from self.launches(called, runs)
            elif instruction.opcode not in _FREE and not instruction.opcode.endswith("-done"):
                inputs = [own[operand].shapes[0] for operand in instruction.operands if operand in own]
                yield self._launch(instruction, inputs, runs)

    def _launch(self, instruction: _Instruction, inputs: list[Shape], runs: int) -> Launch:
        source, made, target = self._source(instruction), instruction.shapes, instruction.attribute('target="(.*?)"')
        read = sum(shape.bytes for shape in inputs)
        if "cublas" in target:
            config = json.loads(instruction.attributes.partition("backend_config=")[2])["gemm_backend_config"]
            axes = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
            flops = 2 * made[0].elements * math.prod(inputs[0].sizes[int(axis)] for axis in axes)
            return Launch("matmul", source, runs, read + made[0].bytes, made[:-1], flops, inputs[0].dtype)
        if kernel := instruction.attribute(r'op_name="[^"]*banded_attention_(\w+)/') * bool(target):
            return Launch("kernel", kernel, runs, read + sum(shape.bytes for shape in made), made)
        if instruction.opcode != "fusion":
            return Launch("fusion", source, runs, read + sum(shape.bytes for shape in made), made)

        body = self.computations[instruction.attribute(r"calls=%([\w.-]+)")]
        root = next(reversed(body.values()))
        roots = [self._behind_bitcasts(body, body[x]) for x in root.operands] if root.opcode == "tuple" else [root]
        roots = [self._behind_bitcasts(body, x) for x in roots]
        updates = [body[x.operands[_UPDATE_OPERAND[x.opcode]]].shapes[0] for x in roots if x.opcode in _UPDATE_OPERAND]
        made = [shape for x in roots if not self._is_in_place(body, x) for shape in x.shapes]
        read = sum(self._bytes_read(body, name) for name, x in body.items() if x.opcode == "parameter")
        moved = read + sum(shape.bytes for shape in (*made, *updates))
        for dot in (x for x in body.values() if x.opcode == "dot"):
            left, axes = body[dot.operands[0]].shapes[0], dot.attribute(r"lhs_contracting_dims=\{(.*?)\}").split(",")
            flops = 2 * dot.shapes[0].elements * math.prod(left.sizes[int(axis)] for axis in axes if axis)
            return Launch("matmul", source, runs, moved, made, flops, left.dtype)
        return Launch("fusion", source, runs, moved, made)

    def _is_in_place(self, body: dict[str, _Instruction], root: _Instruction) -> bool:
        if root.opcode not in _UPDATE_OPERAND:
            return False
        target = self._behind_bitcasts(body, body[root.operands[0]])
        return target.opcode == "parameter" or self._is_in_place(body, target)

    def _behind_bitcasts(self, body: dict[str, _Instruction], instruction: _Instruction) -> _Instruction:
        while instruction.opcode == "bitcast":
            instruction = body[instruction.operands[0]]
        return instruction

    def _bytes_read(self, body: dict[str, _Instruction], name: str) -> int:
        total = 0
        for user_name, user in body.items():
            if name not in user.operands:
                continue
            if user.opcode == "bitcast" and any(user_name in x.operands for x in body.values()):
                total += self._bytes_read(body, user_name)
            elif user.opcode in _READS_A_PART and user.operands[0] == name:
                total += user.shapes[0].bytes
            elif user.opcode not in _UPDATE_OPERAND or user.operands[0] != name:
                return body[name].shapes[0].bytes
        return min(total, body[name].shapes[0].bytes)

    def _source(self, instruction: _Instruction) -> str:
        """The innermost line, and the line of another file that called it."""
        number, places = int(instruction.attribute(r"stack_frame_id=(\d+)") or 0), []
        while number in self.frames:
            place, number = self.frames[number]
            places.append(place)
        if not places:
            return f"{instruction.opcode} to {instruction.shapes[0]}"
        callers = [place for place in places if place.partition(":")[0] != places[0].partition(":")[0]]
        is_backward = "transpose(" in instruction.attribute(r'op_name="(.*?)"')
        return " < ".join([places[0], *callers[:1]]) + " backward" * is_backward


def _shapes(text: str) -> list[Shape]:
    found = re.findall(r"(\w+)\[([\d,]*)\]", text)
    return [Shape(dtype, tuple(int(size) for size in sizes.split(",") if size)) for dtype, sizes in found]

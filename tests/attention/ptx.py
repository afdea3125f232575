"""Runs a straight-line PTX kernel for one warpgroup, with its 128 threads in lock step. It only moves numbers."""

import operator
import re

import numpy as np

_THREADS = np.arange(128)
_OPERATIONS = {
    **dict.fromkeys(("mov", "cvt", "cvta"), lambda x: x),
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "mad": lambda x, y, z: x * y + z},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift},
    "bfe": lambda x, first, bits: x >> first & (1 << bits) - 1,
    "selp": lambda x, y, condition: np.where(condition, x, y),
    "shfl": lambda x, lane, *_: x[_THREADS // 32 * 32 + lane],
}
_IGNORED = ("fence", "bar", "elect", "ret")


def run(ptx, arrays, shared_words):
    """`arrays` are the kernel's float32 arguments. Gives them as they are afterwards."""
    starts = np.cumsum([shared_words, *(array.size for array in arrays)])
    memory = np.concatenate([np.full(shared_words, np.nan), *(array.ravel() for array in arrays)])
    registers = {"%tid.x": _THREADS, "__dynamic_shmem__0": 0 * _THREADS}

    def value(operand):
        return registers[operand] if operand in registers else np.full(128, int(operand, 0))

    for opcode, text in re.findall(r"^\s*([a-z@][\w.:%!]*)\s*(.*?);", ptx, re.MULTILINE):
        name, *modifiers = opcode.split(".")
        operands = re.findall(r"[^\s,{}\[\]]+", text)
        if name == "ld" and "param" in opcode:
            registers[operands[0]] = np.full(128, 4 * starts[int(operands[1].rpartition("_")[2])])
        elif name in ("ld", "st"):
            base, _, offset = operands.pop(-1 if name == "ld" else 0).partition("+")
            word = (value(base) + int(offset or 0)) // 4
            assert ((word >= 0) & (word < shared_words)).all() == ("shared" in opcode)
            for n, operand in enumerate(operands):
                if name == "ld":
                    registers[operand] = memory[word + n]
                else:
                    memory[word + n] = value(operand)
        elif name not in _IGNORED:
            operation = getattr(operator, modifiers[0]) if name == "setp" else _OPERATIONS[name]
            registers[operands[0]] = operation(*map(value, operands[1:]))
    return [part.reshape(array.shape) for part, array in zip(np.split(memory, starts[:-1])[1:], arrays, strict=True)]

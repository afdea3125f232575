"""Turns a kernel's PTX into machine code, and counts instructions in nvdisasm's listing of that."""

import heapq
import importlib.util
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", re.MULTILINE)


class Assembled(NamedTuple):
    name: str  # after "banded_attention_"
    is_mosaic: bool
    remarks: str  # all that ptxas said
    listing: str


def assembled(ptx: Path) -> Assembled | None:
    """None for a kernel that is not ours."""
    source, binary = ptx.read_text(), ptx.with_suffix(".cubin")
    if (entry := re.search(r"\.entry banded_attention_(\w+?)(_mosaic_gpu_kernel)?\(", source)) is None:
        return None
    remarks = _cuda_tool("ptxas", "--verbose", "--gpu-name", find(r"\.target (\w+)", source), ptx, "-o", binary)
    return Assembled(entry[1], bool(entry[2]), remarks, _cuda_tool("nvdisasm", binary))


def find(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"The compiler's output has changed: it has no {pattern!r}.")
    return match[1]


def instructions(listing: str) -> list[str]:
    return [instruction for _, instruction in _LINE.findall(listing) if instruction]


def tile_instructions(listing: str) -> int | None:
    """The shortest loop through a matmul. A mask that a branch can avoid, and any waiting, are not in it."""
    labels: dict[str, int] = {}
    code: list[str] = []
    for label, instruction in _LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)

    def successors(at: int) -> list[int]:
        if "FENCE" in code[at]:  # the end of a job
            return []
        branch = re.search(r"\bBRA\b(.*)`\((\S+)\)", code[at])
        is_conditional = code[at].startswith("@") or (branch is not None and "," in branch[1])
        goes_on = is_conditional or (branch is None and "EXIT" not in code[at])
        return ([labels[branch[2]]] if branch else []) + ([at + 1] if goes_on and at + 1 < len(code) else [])

    following = [successors(at) for at in range(len(code))]
    loops = (_shortest_loop(following, at) for at, instruction in enumerate(code) if "HGMMA" in instruction)
    return min(filter(None, loops), default=None)


def _shortest_loop(following: list[list[int]], start: int) -> int | None:
    queue, seen = [(1, at) for at in following[start]], set()
    while queue:
        count, at = heapq.heappop(queue)
        if at == start:
            return count
        if at not in seen:
            seen.add(at)
            for after in following[at]:
                heapq.heappush(queue, (count + 1, after))
    return None


def _cuda_tool(name: str, *arguments: str | Path) -> str:
    wheels: Any = importlib.util.find_spec("nvidia")
    tool = next(path for root in wheels.submodule_search_locations for path in Path(root).glob(f"*/bin/{name}"))
    return subprocess.run(
        [tool, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout

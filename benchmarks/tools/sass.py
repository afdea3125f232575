"""Counts the instructions that a warp runs for one tile, in nvdisasm's listing of a Mosaic kernel."""

import heapq
import re

_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(.*?) ?;", re.MULTILINE)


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

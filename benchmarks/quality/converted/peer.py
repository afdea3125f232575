"""The source model in transformers, and what the sections share."""

import gzip
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

SHORTEST, LONGEST = 2000, 4096


class Source:
    def __init__(self, name: str, head: str = "") -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = getattr(transformers, f"AutoModel{head}").from_pretrained(name)

    def count(self, text: str) -> int:
        return len(self.tokenizer(text, verbose=False)["input_ids"])

    def start_of(self, text: str, tokens: int) -> str:
        offsets = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return text[: offsets["offset_mapping"][:tokens][-1][1]]

    def on_pieces(
        self, text: str, length: int, overlap: int, question: str | None = None
    ) -> Iterator[tuple[int, np.ndarray, Any]]:
        """For each piece: where its part of the text starts in the sequence, those tokens' offsets, and the output."""
        whole = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = whole["input_ids"], np.array(whole["offset_mapping"])
        frame = self.tokenizer(*filter(None, [question, "a"]))
        first = frame.sequence_ids().index(int(question is not None))
        room = length - len(frame["input_ids"]) + 1
        for start in range(0, max(1, len(ids) - overlap), room - overlap):
            own = ids[start : start + room]
            middles = {name: own if name == "input_ids" else [x[first]] * len(own) for name, x in frame.items()}
            inputs = {name: torch.tensor([x[:first] + middles[name] + x[first + 1 :]]) for name, x in frame.items()}
            with torch.no_grad():
                output = self.model(**inputs)
            yield first, offsets[start : start + room], output


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def read_lines(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return list(map(json.loads, file))

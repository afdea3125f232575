"""Converts fine-tuned models, and scores them with no training on documents of 2,000 to 4,096 tokens.

DIR holds litbank/entities, covid_qa and squality. The peer is the source model in transformers, cut at its limit or run
over overlapping pieces. Needs the compare extra.
"""

import argparse
from pathlib import Path

from benchmarks.quality.converted import positions, retrieval, spans, windows
from benchmarks.target import Findings

SECTIONS = {
    "tagging": spans.tagging,
    "names": positions.names,
    "qa": spans.question_answering,
    "roberta": spans.roberta_recipes,
    "embedding": retrieval.embedding,
    "reranking": retrieval.reranking,
    "embedder_windows": windows.embedders,
    "reranker_windows": windows.rerankers,
    "short": retrieval.short_text,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--count", type=int, help="of texts or questions, in place of each section's own")


def run(arguments: argparse.Namespace) -> Findings:
    for name in arguments.sections:
        yield f"\n{name}"
        yield from SECTIONS[name](arguments.data, *filter(None, [arguments.count]))

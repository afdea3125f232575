"""Converts fine-tuned models, and scores them with no training on documents of 2,000 to 4,096 tokens.

    python -m benchmarks.converted --data DIR [--sections tagging qa ...] [--count N]

DIR holds litbank/entities, covid_qa and squality. The peer is the source model in transformers, cut at its limit or run
over overlapping pieces. Needs the compare extra. The exit status is 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.converted import retrieval, spans, windows

SECTIONS = {
    "tagging": spans.tagging,
    "qa": spans.question_answering,
    "roberta": spans.roberta_recipes,
    "embedding": retrieval.embedding,
    "reranking": retrieval.reranking,
    "embedder_windows": windows.embedders,
    "reranker_windows": windows.rerankers,
    "short": retrieval.short_text,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--count", type=int, help="of texts or questions, in place of each section's own")
    arguments = parser.parse_args()
    missed = False
    for name in arguments.sections:
        for text, met in SECTIONS[name](arguments.data, *filter(None, [arguments.count])):
            print(f"{name}: {text}{'' if met is None else ': met' if met else ': MISSED'}", flush=True)
            missed |= met is not None and not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

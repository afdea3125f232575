"""Rank the documents of a corpus for a query, or for each in a file."""

import argparse
import contextlib
import dataclasses
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from longformer_jax.cli import options
from longformer_jax.cli.output import write_records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, printable, whole_number

if TYPE_CHECKING:
    from longformer_jax.data.examples import Example

_USUAL_TOP, _USUAL_RERANKED = 10, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    corpus = "a folder of text files, a table, a folder in BEIR's layout, or a hub dataset"
    parser.add_argument("--corpus", required=True, dest="data", metavar="PATH", help=corpus)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--query", action="append", metavar="TEXT", help="may be given several times")
    asked.add_argument("--queries", metavar="FILE", help="one on each line of a text file, or a table")
    parser.add_argument("--top", type=int, default=_USUAL_TOP, metavar="N", help="documents for a query (default: 10)")
    written = "a TREC run, or by its suffix .jsonl, .json or .csv (default: a list to read, on standard output)"
    parser.add_argument("--output", type=Path, metavar="FILE", help=written)
    parser.add_argument("--rerank", metavar="DIR", help="a model for pairs, which puts the best documents in order")
    parser.add_argument("--rerank_top", type=int, metavar="N", help="how many it reads (default: 20, or --top if more)")
    parser.add_argument("--relevant_label", metavar="LABEL", help="of that model, where its labels' names do not tell")
    parser.add_argument("--batch_size", type=int, metavar="N", help="rows in one call (default: by their length)")
    parser.add_argument("--length", type=int, metavar="N", help="of a sequence (default: all that the model takes)")
    options.add_settings(parser, "for an embedder", options.flags_of("search", options.EMBEDDING))
    options.add_reading_options(parser, ("id", "text", "title", "query"), "of a hub dataset (default: train)")
    parser.set_defaults(formats=(".csv",), max_examples=None)


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.data.examples import Example, Tally, well_formed
    from longformer_jax.data.readers.judgements import read_corpus, read_queries
    from longformer_jax.inference.search import Reranker, Searcher
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.training.run.model import model_folder

    depth, tally, settings = _depth(arguments), Tally(), vars(arguments)
    options.check_data_options(arguments)
    data = Dataset.with_options(settings, arguments.data, options.split_from(arguments, "train"))
    if arguments.queries is None:
        queries = [Example(f"Query {n}", str(n), well_formed(text)) for n, text in enumerate(arguments.query, 1)]
    else:
        queries = read_queries(Dataset(arguments.queries, arguments.encoding), settings, tally)
    for query in (query for query in queries if not query.document.strip()):
        raise UsageError(f"{query.place} is empty. Give it a text, or take it out.")

    def documents() -> Iterator[Example]:
        tally.counts.clear()
        return read_corpus(data, settings, tally)

    next(read_corpus(data, settings, Tally(quiet=True)))  # a wrong path or column should not wait for the model
    with contextlib.ExitStack() as folders:

        def opened(name: str, length: int | None) -> TrainedModel:
            folder = folders.enter_context(model_folder(name))
            return TrainedModel(folder, length, arguments.batch_size, name=name, **options.load_options(arguments))

        searcher = Searcher(opened(arguments.model, arguments.length), settings)
        reranker = arguments.rerank and Reranker(
            opened(arguments.rerank, None), arguments.relevant_label, arguments.truncate
        )
        hits = searcher.search(documents, data.path, queries, depth)
        tally.report(data.path)
        texts = searcher.texts(documents, hits) if reranker or "start" in hits[0][0] else {}
        hits = reranker.rerank(queries, hits, texts) if reranker else hits
    for hit in (hit for own in hits for hit in own if "start" in hit):
        hit["passage"] = (texts[hit["id"]].written or texts[hit["id"]].document)[hit["start"] : hit["end"]]
    found = [dataclasses.replace(query, answer=own[: arguments.top]) for query, own in zip(queries, hits, strict=True)]
    if arguments.output is None:
        sys.stdout.buffer.write("\n".join(f"{_readable(query)}\n" for query in found).encode())
    else:
        records = ({"query_id": x.id, "rank": rank, **hit} for x in found for rank, hit in enumerate(x.answer, 1))
        write_records(records, arguments.output, usual=".trec")


def _depth(arguments: argparse.Namespace) -> int:
    """How many documents the embedder must find."""
    top = whole_number("--top", arguments.top, 1)
    for name in ("rerank_top", "relevant_label"):
        if getattr(arguments, name) is not None and not arguments.rerank:
            raise UsageError(f"--{name} does nothing without a model. Name one with --rerank.")
    if arguments.rerank_top is None:
        return max(top, _USUAL_RERANKED) if arguments.rerank else top
    if whole_number("--rerank_top", arguments.rerank_top, 1) < top:
        raise UsageError(f"--rerank_top is less than --top, which is {top}. Raise the one, or lower the other.")
    return arguments.rerank_top


def _readable(query: "Example") -> str:
    lines = [textwrap.shorten(query.document, 100, placeholder=" ...")]
    for rank, hit in enumerate(query.answer, 1):
        where = f", characters {hit['start']:,} to {hit['end']:,}" if "start" in hit else ""
        is_plain = hit["id"].isprintable() and not hit["id"].startswith(("'", '"'))
        lines.append(f"{rank:3}. {hit['score']:.3f}  {hit['id'] if is_plain else repr(hit['id'])}{where}")
        lines += textwrap.wrap(
            " ".join(hit.get("passage", "").split()), 100, initial_indent=" " * 5, subsequent_indent=" " * 5
        )
    return printable("\n".join(lines))

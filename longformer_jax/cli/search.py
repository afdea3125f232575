"""Rank the documents of an index or a corpus for a query, or for each in a file."""

import argparse
import contextlib
import dataclasses
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from longformer_jax.cli import options
from longformer_jax.cli.output import write_records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, printable, whole_number
from longformer_jax.files import JsonDict
from longformer_jax.tasks.settings import SEARCH_MODES

if TYPE_CHECKING:
    from longformer_jax.data.examples import Example
    from longformer_jax.search.scoring import Hit

_USUAL_TOP, _USUAL_RERANKED = 10, 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, "; for --corpus")
    searched = parser.add_mutually_exclusive_group(required=True)
    searched.add_argument("--index", metavar="INDEX", help="a folder that the command index wrote")
    searched.add_argument("--corpus", dest="data", metavar="PATH", help=options.CORPUS)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--query", action="append", metavar="TEXT", help="may be given several times")
    asked.add_argument("--queries", metavar="FILE", help="one on each line of a text file, or a table")
    modes = "by vectors, by words, or by both (default: hybrid)"
    parser.add_argument("--mode", choices=SEARCH_MODES, default="hybrid", help=modes)
    parser.add_argument("--top", type=int, default=_USUAL_TOP, metavar="N", help="documents for a query (default: 10)")
    written = "a TREC run, or by its suffix .jsonl, .json or .csv (default: a list to read, on standard output)"
    parser.add_argument("--output", type=Path, metavar="FILE", help=written)
    parser.add_argument("--rerank", metavar="DIR", help="a model for pairs, which puts the best documents in order")
    parser.add_argument("--rerank_top", type=int, metavar="N", help="how many it reads (default: 20, or --top if more)")
    parser.add_argument("--relevant_label", metavar="LABEL", help="of that model, where its labels' names do not tell")
    options.add_search_options(parser, ("id", "text", "title", "query"))
    parser.set_defaults(formats=(".csv",), max_examples=None)


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.data.examples import Example, Tally, well_formed
    from longformer_jax.data.readers.judgements import read_queries
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.search.corpus import cached_corpus, corpus_reader
    from longformer_jax.search.index import Index
    from longformer_jax.search.reranking import Reranker
    from longformer_jax.search.store import RECORD
    from longformer_jax.training.run.model import model_folder

    depth, tally, settings = _depth(arguments), Tally(), vars(arguments)
    options.check_data_options(arguments)
    if arguments.data is not None and arguments.model is None:
        raise UsageError("--corpus needs an embedder. Name one with --model, or search an index with --index.")
    if arguments.queries is None:
        queries = [Example(f"Query {n}", str(n), well_formed(text)) for n, text in enumerate(arguments.query, 1)]
    else:
        queries = read_queries(Dataset(arguments.queries, arguments.encoding), settings, tally)
    for query in (query for query in queries if not query.document.strip()):
        raise UsageError(f"{query.place} is empty. Give it a text, or take it out.")

    with contextlib.ExitStack() as folders:

        def opened(name: str, length: int | None) -> TrainedModel:
            folder = folders.enter_context(model_folder(name))
            return TrainedModel(folder, length, arguments.batch_size, name=name, **options.load_options(arguments))

        if arguments.index is None:
            data = Dataset.with_options(settings, arguments.data, options.split_from(arguments, "train"))
            documents = corpus_reader(data, settings, tally)
        reranker = arguments.rerank and Reranker(
            opened(arguments.rerank, None), arguments.relevant_label, arguments.truncate
        )
        if arguments.index is None:
            index = cached_corpus(opened(arguments.model, arguments.length), settings, documents, data.path)
        else:
            if not Path(arguments.index, RECORD).expanduser().is_file():
                raise UsageError(f"There is no index in {arguments.index}. Build one with `longformer-jax index`.")
            index = Index(arguments.index, arguments.model, **options.index_options(arguments))
            if not len(index):
                raise UsageError(f"{arguments.index} holds no documents. Add some with `longformer-jax index`.")
        tally.report(arguments.data or arguments.queries)
        hits = index.search_all(queries, depth, arguments.mode)
        hits = reranker.rerank(queries, hits, index.texts({x.id for own in hits for x in own})) if reranker else hits
    places = ("start", "end", "passage") * index.has_passages
    found = [
        dataclasses.replace(query, answer=[_record(hit, places) for hit in own[: arguments.top]])
        for query, own in zip(queries, hits, strict=True)
    ]
    if arguments.output is None:
        sys.stdout.buffer.write("\n".join(f"{_readable(query)}\n" for query in found).encode())
    else:
        records = ({"query_id": x.id, "rank": rank, **hit} for x in found for rank, hit in enumerate(x.answer, 1))
        write_records(records, arguments.output, usual=".trec")


def _record(hit: "Hit", places: tuple[str, ...]) -> JsonDict:
    return {"id": hit.id, "score": hit.score} | dict(zip(places, (hit.start, hit.end, hit.text), strict=False))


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

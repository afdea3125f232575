"""Build an index of a corpus for search, or bring one up to date."""

import argparse
from pathlib import Path

from longformer_jax.cli import options
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser, "; only for a new index")
    parser.add_argument("--corpus", required=True, dest="data", metavar="PATH", help=options.CORPUS)
    parser.add_argument("--output", required=True, metavar="INDEX", help="its folder")
    options.add_search_options(parser, ("id", "text", "title"))


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.data.examples import Tally
    from longformer_jax.search.corpus import corpus_reader
    from longformer_jax.search.index import Index

    data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "train"))
    check_output(Path(arguments.output).expanduser(), [arguments.data], [])
    corpus_reader(data, vars(arguments), Tally(quiet=True))  # a bad corpus should fail before a folder is made
    index = Index(arguments.output, arguments.model, **options.index_options(arguments))
    index.update_from(data, vars(arguments))
    print(f"{arguments.output} holds {len(index):,} documents.")

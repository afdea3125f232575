"""Score a model on a file: a fine-tuned one or an embedder by its task's metrics, a language model in bits."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from longformer_jax.cli import options
from longformer_jax.cli.options import add_model_options, load_options
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import JsonDict, write_json

if TYPE_CHECKING:
    import numpy as np

    from longformer_jax.inference.trained import TrainedModel

_ROLES = (*options.INPUT_ROLES, *options.ANSWER_ROLES)
_SEARCH_ROLES = ("query", "positive", "negative", "score", "title")
_EMBEDDING = options.flags_of("evaluate", options.EMBEDDING)
_SEARCH = (*_EMBEDDING, "recall_at")
_FLAGS = {
    "character LM": ("protocol", "stride"),
    "masked LM": ("text_column", "document_separator", *options.READING, "within_documents"),
    "fine-tuned model": ("batch_size", *options.READING, *(f"{x}_column" for x in _ROLES), *options.TASK_SETTINGS),
    "model for search": ("batch_size", *options.READING, *(f"{x}_column" for x in ("text", *_SEARCH_ROLES)), *_SEARCH),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    split = (
        "hub dataset or qrels: validation by default; character LM: all (the default), or train, dev or test of 90/5/5"
    )
    length = "as in fine-tuning, an embedder's or masked LM's limit, or 32256 characters"
    options.add_data_options(parser, (*_ROLES, *_SEARCH_ROLES), split, length)
    options.add_task_settings(parser, "evaluate")
    embedder = options.add_settings(parser, "for an embedder", _EMBEDDING)
    embedder.add_argument("--recall_at", type=int, nargs="+", metavar="K", help="(default: 1 10 100)")

    characters = parser.add_argument_group("character LM", "--max_examples counts bytes; --data may be enwik8 or text8")
    characters.add_argument(
        "--protocol",
        choices=("both", "streaming", "paper"),
        help="streaming reads each byte once; the paper's overlapping sequences cost up to length / stride times that",
    )
    characters.add_argument("--stride", type=int, help="how many bytes each of those sequences scores (default: 512)")

    tokens = parser.add_argument_group("masked LM", "--max_examples counts sequences")
    tokens.add_argument("--document_separator", metavar="TEXT", help="in a text file (default: it is one document)")
    tokens.add_argument("--within_documents", action="store_true", default=None, help="keep attention inside each")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.training.run.model import model_folder

    options.check_data_options(arguments)
    with model_folder(arguments.model) as folder:
        trained = TrainedModel(
            folder, arguments.length, arguments.batch_size, arguments.model, **load_options(arguments)
        )
        kind = _kind(trained, arguments)
        for other, flags in _FLAGS.items():
            for name in flags:
                if name not in _FLAGS[kind] and getattr(arguments, name) is not None:
                    raise UsageError(f"--{name} is for a {other}. Leave it out.")
        if kind == "fine-tuned model":
            data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
            job = trained.predicting(options.settings_from(arguments))
            results = job.predictor.score(job.on_data(data, arguments.max_examples, answers=True))
        elif arguments.overrides:
            raise UsageError(f"Unexpected argument {arguments.overrides[0]}. See --help.")
        elif kind == "character LM":
            results = _score_characters(folder, arguments)
        else:
            results = (_score_masked if kind == "masked LM" else _score_search)(trained, arguments)
    if arguments.output is None:
        print(json.dumps(results, indent=2, allow_nan=False))
    else:
        write_json(arguments.output.resolve(), results)


def _kind(trained: "TrainedModel", arguments: argparse.Namespace) -> str:
    from longformer_jax.data.readers.judgements import is_beir
    from longformer_jax.weights.sentence_modules import MODULES

    if trained.predictor_class() is not None:
        return "fine-tuned model"
    if trained.head == "next_byte":
        return "character LM"
    # A folder that names no class may have a masked LM's head all the same.
    is_embedder = trained.head == "encoder" and trained.source.file(MODULES)
    is_asked = any(getattr(arguments, name) is not None for name in (*_SEARCH, "query_column", "positive_column"))
    return "model for search" if is_embedder or is_asked or is_beir(arguments.data) else "masked LM"


def _score_search(trained: "TrainedModel", arguments: argparse.Namespace) -> JsonDict:
    from longformer_jax.data.examples import Tally
    from longformer_jax.data.ranking import RECALL_AT
    from longformer_jax.data.readers.judgements import is_beir, qrels_file, read_collection
    from longformer_jax.inference.search import Searcher

    if not is_beir(arguments.data):
        split = options.split_from(arguments, "validation")
    else:
        split = arguments.split or ("validation" if qrels_file(arguments.data, "validation") else "test")
    data, tally = Dataset.with_options(vars(arguments), arguments.data, split), Tally()
    recall_at = [whole_number("--recall_at", k, 1) for k in dict.fromkeys(arguments.recall_at or RECALL_AT)]
    collection = read_collection(data, vars(arguments), tally)
    collection = collection._replace(queries=collection.queries[: arguments.max_examples])
    results = Searcher(trained, vars(arguments)).evaluate(collection, recall_at)
    tally.report(data.path)
    return results


def _score_characters(folder: str, arguments: argparse.Namespace) -> JsonDict:
    from longformer_jax.models.char_lm import inference
    from longformer_jax.models.char_lm.model import CharLM

    stride = whole_number("--stride", 512 if arguments.stride is None else arguments.stride, 1)
    length = whole_number("--length", 32_256 if arguments.length is None else arguments.length, stride)
    split = arguments.split or "all"
    one_of("--split", split, ("all", "train", "dev", "test"))
    model = CharLM.from_pretrained(folder, **load_options(arguments))
    text = _read_bytes(arguments.data, split)[: arguments.max_examples]

    results: JsonDict = {"split": split, "bytes": len(text)}
    if arguments.protocol != "paper":
        results["streaming_bpc"] = inference.bits_per_character(inference.streaming_bits(model, text))
    if arguments.protocol != "streaming":
        bits = inference.overlapping_bits(model, text, length, stride)
        results |= {"paper_bpc": inference.bits_per_character(bits), "length": length, "stride": stride}
    return results


def _score_masked(trained: "TrainedModel", arguments: argparse.Namespace) -> JsonDict:
    from longformer_jax.data.readers.documents import Corpus

    corpus = Corpus.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
    length = None if arguments.length is None else whole_number("--length", arguments.length, 3)
    return trained.score_masked(corpus, length, arguments.max_examples, not arguments.within_documents)


def _read_bytes(data: str, split: str) -> "np.ndarray":
    from longformer_jax.data.readers import corpora
    from longformer_jax.data.readers.files import read_bytes

    path = Path(data).expanduser()
    text = corpora.load_corpus(data) if data in corpora.NAMES and not path.is_file() else read_bytes(path)
    part = text if split == "all" else corpora.split(text)[split]
    if not len(part):
        raise UsageError(f"{data} has only {len(text)} bytes, too few for a {split} split. Leave out --split.")
    return part

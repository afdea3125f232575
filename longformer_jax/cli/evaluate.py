"""Score a model on a file: a fine-tuned one or an embedder by its task's metrics, a language model in bits."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, cast

from longformer_jax.cli import options
from longformer_jax.cli.output import write_records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.errors import UsageError, one_of, printable, whole_number
from longformer_jax.files import JsonDict, write_json
from longformer_jax.tasks.settings import SEARCH_MODES

if TYPE_CHECKING:
    import numpy as np

    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.tasks.task import Task

Scored = tuple[JsonDict, list[JsonDict]]  # the results, and the mistakes

_ROLES = (*options.INPUT_ROLES, *options.ANSWER_ROLES)
_SEARCH_ROLES = ("query", "positive", "negative", "score", "title")
_EMBEDDING = {name: own for name, own in options.flags_of("evaluate", options.EMBEDDING).items() if name != "truncate"}
_SEARCH = (*_EMBEDDING, "recall_at", "mode")
_SETTINGS = options.flags_of("evaluate", options.TASK_SETTINGS)
_SHARED = ("batch_size", "errors", "truncate", *options.READING)
_FLAGS = {
    "character LM": ("protocol", "stride"),
    "masked LM": ("text_column", "document_separator", *options.READING, "within_documents"),
    "fine-tuned model": (*_SHARED, *(f"{x}_column" for x in _ROLES), *_SETTINGS),
    "model for search": (*_SHARED, *(f"{x}_column" for x in ("text", *_SEARCH_ROLES)), *_SEARCH),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_options(parser)
    split = (
        "hub dataset or qrels: validation by default; character LM: all (the default), or train, dev or test of 90/5/5"
    )
    length = "as in fine-tuning, an embedder's or masked LM's limit, or 32256 characters"
    options.add_data_options(parser, (*_ROLES, *_SEARCH_ROLES), split, length, (), "a work directory's validation data")
    mistakes = "for the wrong examples, the most confident first: JSON, or by its suffix .csv"
    parser.add_argument("--errors", type=Path, metavar="FILE", help=mistakes)
    options.add_task_settings(parser, "evaluate")
    embedder = options.add_settings(parser, "for an embedder", _EMBEDDING)
    embedder.add_argument("--mode", choices=SEARCH_MODES, help="of the search (default: vector, the model alone)")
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
    from longformer_jax.inference.review import as_tables
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.training.run.model import model_folder

    _check_outputs(arguments)
    with model_folder(arguments.model) as folder:
        loading = options.load_options(arguments)
        trained = TrainedModel(folder, arguments.length, arguments.batch_size, arguments.model, **loading)
        kind = _kind(trained, arguments)
        for other, flags in _FLAGS.items():
            for name in flags:
                if name not in _FLAGS[kind] and getattr(arguments, name) is not None:
                    raise UsageError(f"--{name} is for a {other}. Leave it out.")
        if arguments.overrides and kind != "fine-tuned model":
            raise UsageError(f"Unexpected argument {arguments.overrides[0]}. See --help.")
        task = _own_task(trained, kind, arguments) if arguments.data is None else None
        results, mistakes = _SCORERS[kind](trained, arguments, task)
    if "classes" in results:
        print(printable(as_tables(results)), file=sys.stderr, flush=True)
    if arguments.errors is not None:
        write_records(mistakes, arguments.errors)
    if arguments.output is None:
        print(_as_json(results))
    else:
        write_json(arguments.output.resolve(), results)


def _check_outputs(arguments: argparse.Namespace) -> None:
    options.check_data_options(arguments)
    arguments.errors = options.checked_output(arguments, "--errors", arguments.errors, (".csv",))
    if arguments.errors and arguments.output and arguments.errors.resolve() == arguments.output.resolve():
        raise UsageError("--errors and --output are the same file. Give each its own.")


def _as_json(results: JsonDict) -> str:
    """A line for each field."""
    lines = (f"  {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in results.items())
    return "{\n" + ",\n".join(lines) + "\n}"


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
    return (
        "model for search" if is_embedder or is_asked or (arguments.data and is_beir(arguments.data)) else "masked LM"
    )


def _own_task(trained: "TrainedModel", kind: str, arguments: argparse.Namespace) -> "Task":
    """The run's, which holds its validation data."""
    from longformer_jax.tasks.registry import task_class
    from longformer_jax.training.run.validation import resumed_task

    reading = (*options.READING, "split", "document_separator", "label_separator", "decimal_mark", "label_kind")
    for name, value in vars(arguments).items():
        if value is not None and (name in reading or name.endswith("_column")):
            raise UsageError(f"--{name} is for reading a file. Name one with --data, or leave that out.")
    names = {"character LM": "char_lm", "masked LM": "mlm", "model for search": "retrieval"}
    task = resumed_task(arguments.model, task_class(names.get(kind) or trained.task_class()))
    own = {"data": task.config.data.path, "eval_data": task.config.data.eval_path}
    _check_outputs(argparse.Namespace(**vars(arguments) | own))
    return task


def _score_examples(trained: "TrainedModel", arguments: argparse.Namespace, task: "Task | None") -> Scored:
    from longformer_jax.inference.review import Review
    from longformer_jax.tasks.fine_tuning import FineTuningTask
    from longformer_jax.tasks.predictor import Predictor

    job = trained.predicting(options.settings_from(arguments), with_probabilities=arguments.errors is not None)
    if arguments.errors and type(job.predictor).judge is Predictor.judge:
        raise UsageError("This task's predictions are not right or wrong. Leave out --errors, and use predict.")
    if isinstance(task, FineTuningTask):
        examples = task.data.validation[: arguments.max_examples]
        results = job.on_examples(examples, len(examples), "Validation")
    else:
        data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
        results = job.on_data(data, arguments.max_examples, answers=True)
    review = Review(job.predictor, keeps_mistakes=arguments.errors is not None)
    return job.predictor.score(review.watching(results)) | review.report(), review.mistakes()


def _score_search(trained: "TrainedModel", arguments: argparse.Namespace, task: "Task | None") -> Scored:
    from longformer_jax.data.examples import Tally
    from longformer_jax.data.ranking import RECALL_AT
    from longformer_jax.data.readers.judgements import Collection, is_beir, qrels_file, read_collection
    from longformer_jax.search.corpus import cached_corpus
    from longformer_jax.search.evaluation import evaluate
    from longformer_jax.tasks.retrieval import RetrievalTask

    recall_at = [whole_number("--recall_at", k, 1) for k in dict.fromkeys(arguments.recall_at or RECALL_AT)]
    settings, tally = vars(arguments), Tally()
    if isinstance(task, RetrievalTask):
        queries, documents, shares_ids = task.data.validation
        collection = Collection(lambda: iter(documents), queries, arguments.model, shares_ids)
        own = {"passages": task.config.eval.passages, "truncate": task.config.data.truncate}
        settings = settings | {name: value for name, value in own.items() if settings[name] is None}
    else:
        if not is_beir(arguments.data):
            split = options.split_from(arguments, "validation")
        else:
            split = arguments.split or ("validation" if qrels_file(arguments.data, "validation") else "test")
        collection = read_collection(Dataset.with_options(settings, arguments.data, split), settings, tally)
    collection = collection._replace(queries=collection.queries[: arguments.max_examples])
    index = cached_corpus(trained, settings, collection.documents, collection.origin)
    scored = evaluate(index, collection, arguments.mode or "vector", recall_at)
    tally.report(arguments.data or "Validation")
    return scored


def _score_characters(trained: "TrainedModel", arguments: argparse.Namespace, task: "Task | None") -> Scored:
    from longformer_jax.models.char_lm import inference
    from longformer_jax.models.char_lm.model import CharLM
    from longformer_jax.tasks.char_lm import CharLMTask

    stride = whole_number("--stride", 512 if arguments.stride is None else arguments.stride, 1)
    length = whole_number("--length", 32_256 if arguments.length is None else arguments.length, stride)
    split = arguments.split or ("all" if task is None else "dev")
    one_of("--split", split, ("all", "train", "dev", "test"))
    model = CharLM.from_pretrained(trained.source.name, **options.load_options(arguments))
    text = task.splits[split] if isinstance(task, CharLMTask) else _read_bytes(arguments.data, split)
    text = text[: arguments.max_examples]

    results: JsonDict = {"split": split, "bytes": len(text)}
    if arguments.protocol != "paper":
        results["streaming_bpc"] = inference.bits_per_character(inference.streaming_bits(model, text))
    if arguments.protocol != "streaming":
        bits = inference.overlapping_bits(model, text, length, stride)
        results |= {"paper_bpc": inference.bits_per_character(bits), "length": length, "stride": stride}
    return results, []


def _score_masked(trained: "TrainedModel", arguments: argparse.Namespace, task: "Task | None") -> Scored:
    from longformer_jax.data.readers.documents import Corpus
    from longformer_jax.tasks.mlm import MaskedLMTask

    length = None if arguments.length is None else whole_number("--length", arguments.length, 3)
    across = not arguments.within_documents
    if task is None:
        corpus = Corpus.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
        return trained.score_masked(corpus, length, arguments.max_examples, across), []
    own, across = cast(MaskedLMTask, task), across and task.config.data.attend_across_documents
    return trained.score_masked(own.data.validation, length or own.length, arguments.max_examples, across), []


def _read_bytes(data: str, split: str) -> "np.ndarray":
    from longformer_jax.data.readers import corpora
    from longformer_jax.data.readers.files import read_bytes

    path = Path(data).expanduser()
    text = corpora.load_corpus(data) if data in corpora.NAMES and not path.is_file() else read_bytes(path)
    part = text if split == "all" else corpora.split(text)[split]
    if not len(part):
        raise UsageError(f"{data} has only {len(text)} bytes, too few for a {split} split. Leave out --split.")
    return part


_SCORERS = {
    "fine-tuned model": _score_examples,
    "model for search": _score_search,
    "character LM": _score_characters,
    "masked LM": _score_masked,
}

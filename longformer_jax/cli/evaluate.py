"""Score a model on a file: a fine-tuned one by its task's metrics, a language model in bits."""

import argparse
import json
from pathlib import Path
from typing import Any

from longformer_jax.cli import options
from longformer_jax.cli.options import add_model_options, load_options
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import JsonDict, write_json

_ROLES = (*options.INPUT_ROLES, *options.ANSWER_ROLES)
_FLAGS = {
    "character LM": ("protocol", "stride"),
    "masked LM": ("text_column", "document_separator", *options.READING, "within_documents"),
    "fine-tuned model": (
        "batch_size",
        *options.READING,
        *(f"{role}_column" for role in _ROLES),
        *options.TASK_SETTINGS,
        *options.ANSWER_SETTINGS,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    split = "hub dataset: validation by default; character LM: all (the default), or train, dev or test of 90/5/5"
    options.add_data_options(parser, _ROLES, split, "as in fine-tuning, a masked LM's limit, or 32256 characters")
    options.add_task_settings(parser, with_answers=True)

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
    from longformer_jax.data.readers.locations import Dataset
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.training.run.model import model_folder

    options.check_data_options(arguments)
    with model_folder(arguments.model) as folder:
        trained = TrainedModel(folder, arguments.length, arguments.batch_size, **load_options(arguments))
        is_fine_tuned = trained.predictor_class() is not None
        kind = "fine-tuned model" if is_fine_tuned else "character LM" if trained.head == "next_byte" else "masked LM"
        for other, flags in _FLAGS.items():
            for name in flags:
                if name not in _FLAGS[kind] and getattr(arguments, name) is not None:
                    raise UsageError(f"--{name} is for a {other}. Leave it out.")
        if is_fine_tuned:
            data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
            job = trained.predicting(options.settings_from(arguments))
            results = job.predictor.score(job.on_data(data, arguments.max_examples, answers=True))
        elif arguments.overrides:
            raise UsageError(f"Unexpected argument {arguments.overrides[0]}. See --help.")
        else:
            results = (
                _score_characters(folder, arguments) if kind == "character LM" else _score_masked(trained, arguments)
            )
    if arguments.output is None:
        print(json.dumps(results, indent=2, allow_nan=False))
    else:
        write_json(arguments.output, results)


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


def _score_masked(trained: Any, arguments: argparse.Namespace) -> JsonDict:
    from longformer_jax.data.readers.documents import Corpus

    corpus = Corpus.with_options(vars(arguments), arguments.data, options.split_from(arguments, "validation"))
    return trained.score_masked(
        corpus,
        length=None if arguments.length is None else whole_number("--length", arguments.length, 3),
        sequences=arguments.max_examples,
        attend_across_documents=not arguments.within_documents,
    )


def _read_bytes(data: str, split: str) -> Any:
    from longformer_jax.data.readers import corpora
    from longformer_jax.data.readers.files import read_bytes

    path = Path(data).expanduser()
    text = corpora.load_corpus(data) if data in corpora.NAMES and not path.is_file() else read_bytes(path)
    part = text if split == "all" else corpora.split(text)[split]
    if not len(part):
        raise UsageError(f"{data} has only {len(text)} bytes, too few for a {split} split. Leave out --split.")
    return part

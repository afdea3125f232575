"""Score a model on a file: a character LM in bits per character, a masked LM in bits per masked token."""

import argparse
import json
from pathlib import Path
from typing import Any

from longformer_jax.cli.model_options import add_model_options, load_options
from longformer_jax.errors import UsageError, one_of, whole_number
from longformer_jax.files import write_json

_FOR_CHARACTERS = ("protocol", "stride")
_FOR_TOKENS = ("text_column", "document_separator", "encoding", "subset", "within_documents")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--data", required=True, metavar="FILE", help="whatever data.path or data.dataset may name")
    parser.add_argument(
        "--split",
        help="character LM: all (the default), or train, dev or test of 90/5/5; hub dataset: validation by default",
    )
    parser.add_argument("--max_examples", type=int, metavar="N", help="score only the first N bytes, or N sequences")
    parser.add_argument(
        "--length", type=int, help="of a sequence (default: 32256 for a character LM, or the masked LM's limit)"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="where the JSON goes (default: standard output)")

    characters = parser.add_argument_group("character LM")
    characters.add_argument(
        "--protocol",
        choices=("both", "streaming", "paper"),
        help="streaming reads each byte once; the paper's overlapping sequences cost up to length / stride times that",
    )
    characters.add_argument("--stride", type=int, help="how many bytes each of those sequences scores (default: 512)")

    tokens = parser.add_argument_group("masked LM")
    tokens.add_argument("--text_column", metavar="NAME", help="in a table (default: text)")
    tokens.add_argument("--document_separator", metavar="TEXT", help="in a text file (default: it is one document)")
    tokens.add_argument("--encoding", help="(default: UTF-8)")
    tokens.add_argument("--subset", metavar="NAME", help="of a hub dataset")
    tokens.add_argument("--within_documents", action="store_true", default=None, help="keep attention inside each")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.models.config import FORMAT_VERSION, CharLMConfig
    from longformer_jax.training.workdir import model_folder
    from longformer_jax.weights.folder import read_config
    from longformer_jax.weights.source import Source

    if arguments.max_examples is not None:
        whole_number("--max_examples", arguments.max_examples, 1)
    if arguments.output is not None:
        _check_output(arguments.output, Path(arguments.data).expanduser(), Path(arguments.model).expanduser())
    with model_folder(arguments.model) as folder:
        of_characters = read_config(Source(folder), FORMAT_VERSION)["model_type"] == CharLMConfig.MODEL_TYPE
        for name in _FOR_TOKENS if of_characters else _FOR_CHARACTERS:
            if getattr(arguments, name) is not None:
                raise UsageError(f"--{name} is for a {'masked' if of_characters else 'character'} LM. Leave it out.")
        results = (_score_characters if of_characters else _score_masked_tokens)(folder, arguments)
    if arguments.output is None:
        print(json.dumps(results, indent=2))
    else:
        write_json(arguments.output, results)


def _score_characters(folder: str, arguments: argparse.Namespace) -> dict[str, Any]:
    from longformer_jax.models import char_lm_inference as inference
    from longformer_jax.models.char_lm import CharLM

    stride = whole_number("--stride", 512 if arguments.stride is None else arguments.stride, 1)
    length = whole_number("--length", 32_256 if arguments.length is None else arguments.length, stride)
    split = arguments.split or "all"
    one_of("--split", split, ("all", "train", "dev", "test"))
    model = CharLM.from_pretrained(folder, **load_options(arguments))
    text = _read_bytes(arguments.data, split)[: arguments.max_examples]

    results: dict[str, Any] = {"split": split, "bytes": len(text)}
    if arguments.protocol != "paper":
        results["streaming_bpc"] = inference.bits_per_character(inference.streaming_bits(model, text))
    if arguments.protocol != "streaming":
        bits = inference.overlapping_bits(model, text, length, stride)
        results |= {"paper_bpc": inference.bits_per_character(bits), "length": length, "stride": stride}
    return results


def _score_masked_tokens(folder: str, arguments: argparse.Namespace) -> dict[str, Any]:
    from longformer_jax.data.documents import Corpus
    from longformer_jax.tasks.mlm_scoring import score_folder

    reading = {name: getattr(arguments, name) for name in ("text_column", "document_separator", "encoding", "subset")}
    given = {name: value for name, value in reading.items() if value is not None}
    corpus = Corpus(arguments.data, split=arguments.split or "validation", **given)
    if corpus.files() and arguments.split not in (None, "all"):
        raise UsageError(f"{arguments.data} is not a hub dataset, so it has no splits. Leave out --split.")
    return score_folder(
        folder,
        corpus,
        length=None if arguments.length is None else whole_number("--length", arguments.length, 3),
        sequences=arguments.max_examples,
        attend_across_documents=not arguments.within_documents,
        **load_options(arguments),
    )


def _check_output(output: Path, data: Path, model: Path) -> None:
    """Fails before hours of scoring, not after."""
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"--output {output} must name a file in a folder that exists.")
    if output.exists() and (not output.is_file() or (data.exists() and output.samefile(data))):
        raise UsageError(f"--output {output} is the data file or a device. Name another file, or leave it out.")
    if output.exists() and any(output.resolve().is_relative_to(folder.resolve()) for folder in (data, model)):
        with output.open("rb") as file:
            if not file.read(16).startswith((b'{\n  "split"', b'{\n  "length"')):  # as earlier scores do
                raise UsageError(f"--output {output} is a part of the model or the data. Name another file.")


def _read_bytes(data: str, split: str) -> Any:
    from longformer_jax.data import corpora
    from longformer_jax.data.byte_files import read_bytes

    path = Path(data).expanduser()
    text = corpora.load_corpus(data) if data in corpora.NAMES and not path.is_file() else read_bytes(path)
    part = text if split == "all" else corpora.split(text)[split]
    if not len(part):
        raise UsageError(f"{data} has only {len(text)} bytes, too few for a {split} split. Leave out --split.")
    return part

"""Score a model on a file, in bits per character."""

import argparse
import json
from pathlib import Path
from typing import Any

from longformer_jax.cli.model_options import add_model_options, open_model
from longformer_jax.errors import UsageError, whole_number
from longformer_jax.files import write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument(
        "--data", required=True, metavar="FILE", help="a file (plain, .gz or .zip), or enwik8, text8 or pydoc"
    )
    parser.add_argument(
        "--split", choices=("all", "train", "dev", "test"), default="all", help="which part of 90/5/5 (default: all)"
    )
    parser.add_argument("--max_examples", type=int, metavar="N", help="score only the first N bytes")
    parser.add_argument(
        "--protocol",
        choices=("both", "streaming", "paper"),
        default="both",
        help="streaming reads each byte once; the paper's overlapping sequences cost up to length / stride times that",
    )
    parser.add_argument("--length", type=int, default=32_256, help="of the paper protocol's sequences (default: 32256)")
    parser.add_argument("--stride", type=int, default=512, help="how many bytes each of them scores (default: 512)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where the JSON goes (default: standard output)")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.models import char_lm_inference as inference

    whole_number("--length", arguments.length, whole_number("--stride", arguments.stride, 1))
    if arguments.max_examples is not None:
        whole_number("--max_examples", arguments.max_examples, 1)
    if arguments.output is not None:
        _check_output(arguments.output, Path(arguments.data).expanduser())
    model = open_model(arguments)
    text = _read(arguments.data, arguments.split)[: arguments.max_examples]

    results: dict[str, Any] = {"split": arguments.split, "bytes": len(text)}
    if arguments.protocol != "paper":
        results["streaming_bpc"] = inference.bits_per_character(inference.streaming_bits(model, text))
    if arguments.protocol != "streaming":
        bits = inference.overlapping_bits(model, text, arguments.length, arguments.stride)
        results |= {
            "paper_bpc": inference.bits_per_character(bits),
            "length": arguments.length,
            "stride": arguments.stride,
        }
    if arguments.output is None:
        print(json.dumps(results, indent=2))
    else:
        write_json(arguments.output, results)


def _check_output(output: Path, data: Path) -> None:
    """Fails before hours of scoring, not after."""
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"--output {output} must name a file in a folder that exists.")
    if output.exists() and (not output.is_file() or (data.exists() and output.samefile(data))):
        raise UsageError(f"--output {output} is the data file or a device. Name another file, or leave it out.")


def _read(data: str, split: str) -> Any:
    from longformer_jax.data import corpora
    from longformer_jax.data.byte_files import read_bytes

    path = Path(data).expanduser()
    text = corpora.load_corpus(data) if data in corpora.NAMES and not path.is_file() else read_bytes(path)
    part = text if split == "all" else corpora.split(text)[split]
    if not len(part):
        raise UsageError(f"{data} has only {len(text)} bytes, too few for a {split} split. Leave out --split.")
    return part

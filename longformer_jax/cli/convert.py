"""Make a RoBERTa, XLM-R, CamemBERT or BERT long, or a Longformer longer."""

import argparse
import ast
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="ID_OR_FOLDER", help="a model folder, or a model on the hub")
    parser.add_argument("--output", required=True, metavar="DIR", help="the new model folder")
    parser.add_argument("--max_length", type=int, default=4096, metavar="N", help="in tokens (default: 4096)")
    parser.add_argument(
        "--window",
        type=_numbers,
        metavar="W[,W...]",
        help="both sides together; one, or one per layer (default: 512, or a Longformer's own)",
    )
    parser.add_argument(
        "--dilation",
        type=_numbers,
        metavar="D[,D...]",
        help="one, or one per layer; a layer's may be one per head, as in '1,1,(1,1,2,2)' (default: 1)",
    )
    parser.add_argument(
        "--positions",
        choices=("copy", "interpolate", "random"),
        default="copy",
        help="repeat the source's position rows, stretch them, or keep them and draw the rest (default: copy)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random positions (default: 0)")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--tokenizer", metavar="ID_OR_FOLDER", help="where the tokenizer is, if not with the model")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already in --output")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.models.conversion import convert
    from longformer_jax.training.workdir import model_folder

    names = ("max_length", "window", "dilation", "positions", "seed", "revision", "tokenizer", "overwrite")
    with model_folder(arguments.model) as model:
        print(convert(model, arguments.output, **{name: getattr(arguments, name) for name in names}))


def _numbers(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between") from None

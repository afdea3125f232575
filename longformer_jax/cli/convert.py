"""Make a short encoder or a BART long, with its head, or a long model longer."""

import argparse
import ast
from pathlib import Path

from longformer_jax.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="ID_OR_FOLDER", help="a model folder, or a model on the hub")
    parser.add_argument("--output", required=True, metavar="DIR", help="the new model folder")
    parser.add_argument("--max_length", type=int, metavar="N", help="in tokens (default: 4096, or 16384 for BART)")
    parser.add_argument(
        "--window",
        type=_numbers,
        metavar="W[,W...]",
        help="both sides together; one, or one per layer (default: a long model's own; otherwise 512, but 256 for a "
        "tagger, 384 for question answering, 128 for an embedder and 1024 for BART)",
    )
    parser.add_argument(
        "--dilation",
        type=_numbers,
        metavar="D[,D...]",
        help="one, or one per layer; a layer's may be one per head, as in '1,1,(1,1,2,2)' (default: 1)",
    )
    parser.add_argument(
        "--positions",
        choices=("copy", "inner", "interpolate", "random"),
        help="repeat the source's position rows or those that suit its head, stretch them, or keep them and draw the "
        "rest (default: copy for a language model, and otherwise inner)",
    )
    parser.add_argument(
        "--global_tokens",
        choices=("special", "first", "none"),
        help="which are global unless a call names some (default: a long model's own, a masked LM none, else special)",
    )
    parser.add_argument("--seed", type=int, default=0, help="for random positions (default: 0)")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--tokenizer", metavar="ID_OR_FOLDER", help="where the tokenizer is, if not with the model")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already in --output")
    parser.add_argument("--encoder_only", action="store_true", help="leave out the head")
    parser.add_argument("--for_training", action="store_true", help="write it even if its head fails on long text")
    pooling = parser.add_argument_group("Poolingformer's second level", "with it, --window is 256 for a short model")
    pooling.add_argument(
        "--pooling_layers",
        type=lambda text: text if text == "auto" else _numbers(text),
        metavar="L[,L...]",
        help="counted from 0; auto takes a quarter of the layers",
    )
    pooling.add_argument("--pooling_window", type=int, metavar="W", help="both sides together (default: 1024)")
    pooling.add_argument("--pooling_kernel", type=int, metavar="N", help="tokens in a pool (default: 5)")
    pooling.add_argument("--pooling_stride", type=int, metavar="N", help="between pools (default: 4)")
    pooling.add_argument("--pooling_method", choices=("mean", "max", "ldconv", "mean_ldconv"), help="(default: ldconv)")
    pooling.add_argument("--pooling_mix", action="store_true", default=None, help="read the layer's input")
    pooling.add_argument("--pooling_shares_weights", action="store_true", default=None, help="with the first level")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.conversion.convert import convert
    from longformer_jax.training.run.model import model_folder

    names = ["max_length", "window", "dilation", "positions", "global_tokens"]
    names += ["seed", "revision", "tokenizer", "overwrite", "encoder_only", "for_training"]
    options = {name: value for name, value in vars(arguments).items() if name in names or name.startswith("pooling_")}
    check_output(Path(arguments.output).expanduser(), data=[], models=[arguments.model])
    with model_folder(arguments.model) as model:
        print(convert(model, arguments.output, **options))


def _numbers(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between") from None

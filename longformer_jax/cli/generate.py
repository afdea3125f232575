"""Sample text from a character LM."""

import argparse
import codecs
import itertools
import os
import sys

from longformer_jax.cli.options import add_model_options, load_options
from longformer_jax.errors import printable, real_number, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--prompt", default="", help="the text to continue")
    parser.add_argument("--length", type=int, default=512, metavar="N", help="how many bytes to add (default: 512)")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest byte (default: 1)")
    parser.add_argument("--top_k", type=int, metavar="K", help="draw from the K likeliest bytes only")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.models.char_lm.inference import sample
    from longformer_jax.models.char_lm.model import CharLM
    from longformer_jax.training.run.model import model_folder

    whole_number("--length", arguments.length, 1)
    whole_number("--seed", arguments.seed, 0)
    real_number("--temperature", arguments.temperature, 0)
    if arguments.top_k is not None:
        whole_number("--top_k", arguments.top_k, 1)
    with model_folder(arguments.model) as folder:
        model = CharLM.from_pretrained(folder, **load_options(arguments))
    prompt = os.fsencode(arguments.prompt)
    pieces = sample(
        model, prompt, arguments.length, temperature=arguments.temperature, top_k=arguments.top_k, seed=arguments.seed
    )

    # A file or pipe gets the exact bytes. A terminal gets text that it will not obey.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for piece in itertools.chain([prompt + next(pieces)], pieces):  # so that no line of the log follows the prompt
        sys.stdout.buffer.write(printable(decoder.decode(piece)).encode() if sys.stdout.isatty() else piece)
        sys.stdout.buffer.flush()
    if sys.stdout.isatty():
        print()

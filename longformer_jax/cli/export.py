"""Write a model for ONNX Runtime, or as a folder for transformers and sentence-transformers."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="DIR", help="a model folder, a hub id, or a work directory")
    parser.add_argument("--output", required=True, metavar="DIR", help="the new folder")
    parser.add_argument("--format", choices=("onnx", "transformers"), default="onnx", help="(default: onnx)")
    parser.add_argument("--quantize", choices=("int8",), help="the graph's matmuls, which is faster on a CPU")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already in --output")


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.exporting.export import export

    print(
        export(arguments.model, arguments.output, arguments.format, arguments.quantize, overwrite=arguments.overwrite)
    )

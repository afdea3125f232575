"""Run a fine-tuned model over a file, and write one line of JSON for each example."""

import argparse

from longformer_jax.cli import options
from longformer_jax.cli.options import add_model_options, load_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, options.INPUT_ROLES)
    options.add_task_settings(parser, with_answers=False)


def add_shared_arguments(parser: argparse.ArgumentParser, roles: tuple[str, ...]) -> None:
    add_model_options(parser)
    options.add_data_options(parser, ("id", *roles), "of a hub dataset (default: test)", "as in training")


def run(arguments: argparse.Namespace, pooling: str | None = None) -> None:
    from longformer_jax.data.readers.locations import Dataset
    from longformer_jax.inference.pipeline import TrainedModel
    from longformer_jax.training.run.model import model_folder

    options.check_data_options(arguments)
    data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "test"))
    with model_folder(arguments.model) as folder:
        trained = TrainedModel(folder, options.settings_from(arguments), pooling, **load_options(arguments))
        results = trained.on_data(data, arguments.max_examples)
        options.write_lines(({"id": example.id, **fields} for example, fields in results), arguments.output)

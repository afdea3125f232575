"""Run a fine-tuned model over a file, and write one line of JSON for each example."""

import argparse

from longformer_jax.cli import data_options
from longformer_jax.cli.model_options import add_model_options, load_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, data_options.INPUT_ROLES)
    data_options.add_task_settings(parser, with_answers=False)


def add_shared_arguments(parser: argparse.ArgumentParser, roles: tuple[str, ...]) -> None:
    add_model_options(parser)
    data_options.add_data_options(parser, ("id", *roles), "of a hub dataset (default: test)", "as in training")


def run(arguments: argparse.Namespace, pooling: str | None = None) -> None:
    from longformer_jax.data.locations import Dataset
    from longformer_jax.tasks.trained import TrainedModel
    from longformer_jax.training.run_model import model_folder

    data_options.check_data_options(arguments)
    with data_options.naming_flags():
        data = Dataset.with_options(vars(arguments), arguments.data, data_options.split_from(arguments, "test"))
    with model_folder(arguments.model) as folder, data_options.naming_flags():
        trained = TrainedModel(folder, data_options.settings_from(arguments), pooling, **load_options(arguments))
        results = trained.on_data(data, arguments.max_examples)
        data_options.write_lines(({"id": example.id, **fields} for example, fields in results), arguments.output)

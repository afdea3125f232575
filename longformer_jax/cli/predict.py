"""Run a fine-tuned model over a file, and write one line of JSON or CSV for each example."""

import argparse

from longformer_jax.cli import options
from longformer_jax.cli.output import write_records
from longformer_jax.data.readers.locations import Dataset
from longformer_jax.files import JsonDict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, options.INPUT_ROLES, (".csv",))
    options.add_task_settings(parser, "predict")


def add_shared_arguments(parser: argparse.ArgumentParser, roles: tuple[str, ...], formats: tuple[str, ...]) -> None:
    options.add_model_options(parser)
    options.add_data_options(parser, ("id", *roles), "of a hub dataset (default: test)", "as in training", formats)


def run(arguments: argparse.Namespace, embedding: JsonDict | None = None) -> None:
    """With the settings of an `embedding`, it gives vectors in place of the head's predictions."""
    from longformer_jax.inference.trained import TrainedModel
    from longformer_jax.training.run.model import model_folder

    options.check_data_options(arguments)
    data = Dataset.with_options(vars(arguments), arguments.data, options.split_from(arguments, "test"))
    settings, by_passage = options.settings_from(arguments), embedding and embedding["passages"]
    with model_folder(arguments.model) as folder:
        trained = TrainedModel(folder, arguments.length, arguments.batch_size, **options.load_options(arguments))
        job = trained.predicting(settings) if embedding is None else trained.embedding(settings | embedding)
        results = job.on_data(data, arguments.max_examples)
        records = (
            {"id": x.id, **part} for x, fields in results for part in (fields["passages"] if by_passage else [fields])
        )
        write_records(records, arguments.output)

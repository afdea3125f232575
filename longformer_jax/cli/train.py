"""Train a model, or resume its run."""

import argparse
import logging
from pathlib import Path

from longformer_jax.cli.process import add_cluster_options, asks_for_cluster, join_cluster
from longformer_jax.files import shipped_configs

_EPILOG = """\
Change any key with --config.KEY=VALUE. The usual ones:
  --config.data.path=FILE        what to train on
  --config.init_from=DIR_OR_ID   the model to start from
  --config.max_steps=N           stop early; raise it to go on
  --config.remat=True            always take less memory, and more time
  --config.mesh.fsdp=N           split the weights over N devices
  --config.mesh.sequence=N       split each sequence over N devices

The same command resumes a run. Ctrl-C saves it before stopping.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE[:VARIANT]",
        help=f"a config file, or one of {', '.join(sorted(shipped_configs()))}. Most have the variant tiny",
    )
    parser.add_argument("--workdir", metavar="DIR", help="the run's folder (default: runs/<config>[-<variant>])")
    parser.add_argument("--show_config", action="store_true", help="print every key and its value, and do not train")
    add_cluster_options(parser)
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _EPILOG


def run(arguments: argparse.Namespace) -> None:
    from longformer_jax.cli.overrides import with_overrides
    from longformer_jax.devices.processes import is_first
    from longformer_jax.training.config import flatten, load_config, locate, resolve
    from longformer_jax.training.loop import train

    config = with_overrides(load_config(arguments.config), arguments.overrides)
    if arguments.show_config:
        print("\n".join(f"{key} = {value!r}" for key, value in flatten(resolve(config)).items()))
        return
    if asks_for_cluster(arguments):
        join_cluster(arguments)
        arguments.has_peers = True
        for handler in logging.getLogger("longformer_jax").handlers:
            handler.addFilter(lambda _: is_first())
    path, variant = locate(arguments.config)
    train(config, arguments.workdir or Path("runs", f"{path.stem}-{variant}" if variant else path.stem))

"""Writes a file, and reads it as a task would."""

import json

from longformer_jax.data.examples import Tally
from longformer_jax.data.readers.locations import Dataset


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = contents if isinstance(contents, str | bytes) else json.dumps(contents)
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return path


def examples(kind, path, answers=False, settings=None, **options):
    return list(kind.read(Dataset(str(path), **options), kind.SETTINGS | (settings or {}), Tally(), answers))

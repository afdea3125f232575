"""The named corpora: enwik8 and text8, downloaded once, and Python's own documentation."""

import hashlib
import os
import sys

import numpy as np

from longformer_jax.data.readers.files import read_bytes
from longformer_jax.errors import UsageError, first_line, is_disk_full
from longformer_jax.files import cache_folder, filling_cache, replacing

SOURCE = "http://mattmahoney.net/dc"
MD5 = {"enwik8": "a1fa5ffddb56f4953e226637dabbb36a", "text8": "3bea1919949baf155f99411df5fada7e"}  # once unpacked
NAMES = (*MD5, "pydoc")

_STALL_SECONDS = 30.0
_WAYS_OUT = "Pass your own copy with --config.data.path=FILE, or try `make quickstart`, which downloads nothing."


def load_corpus(name: str) -> np.ndarray:
    if name == "pydoc":
        from pydoc_data.topics import topics

        return np.frombuffer("\n".join(topics[topic] for topic in sorted(topics)).encode(), np.uint8)

    import pooch

    file, source = f"{name}.zip", (os.environ.get("LONGFORMER_JAX_MIRROR") or SOURCE).rstrip("/")
    download = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=_STALL_SECONDS)
    try:
        with filling_cache(path := cache_folder() / file):
            if not path.exists():
                with replacing(path) as draft:
                    download(f"{source}/{file}", draft, None)
        contents = read_bytes(path)
        if (found := hashlib.md5(contents.data, usedforsecurity=False).hexdigest()) != MD5[name]:
            raise UsageError(f"it unpacks to MD5 {found}, not {MD5[name]}")
    except (OSError, ValueError) as error:
        if is_disk_full(error):
            raise
        (cache_folder() / file).unlink(missing_ok=True)
        raise UsageError(f"Could not download {source}/{file} ({first_line(error)}). {_WAYS_OUT}") from None
    return contents


def split(contents: np.ndarray) -> dict[str, np.ndarray]:
    """The standard contiguous 90/5/5 split."""
    held_out = len(contents) // 20
    dev, test = len(contents) - 2 * held_out, len(contents) - held_out
    return {"train": contents[:dev], "dev": contents[dev:test], "test": contents[test:]}

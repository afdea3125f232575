"""The named corpora: enwik8 and text8, downloaded once, and Python's own documentation."""

import hashlib
import logging
import os
import zipfile
from pathlib import Path

import fsspec
import numpy as np
from fsspec.callbacks import TqdmCallback

from longformer_jax.data.readers.files import read_bytes
from longformer_jax.errors import UsageError, first_line, is_disk_full
from longformer_jax.files import cache_folder, filling_cache, replacing

logger = logging.getLogger(__name__)


SOURCE = "http://mattmahoney.net/dc"
MD5 = {"enwik8": "a1fa5ffddb56f4953e226637dabbb36a", "text8": "3bea1919949baf155f99411df5fada7e"}
NAMES = (*MD5, "pydoc")

_CONNECT_SECONDS = 6.0
_STALL_SECONDS = 30.0
_WAYS_OUT = "Pass your own copy with --config.data.path=FILE, or try `make quickstart`, which downloads nothing."


def load_corpus(name: str) -> np.ndarray:
    if name == "pydoc":
        from pydoc_data.topics import topics

        return np.frombuffer("\n".join(topics[topic] for topic in sorted(topics)).encode(), np.uint8)

    path = cache_folder() / name
    if not _is_whole(name, path):
        with filling_cache(path):
            if not _is_whole(name, path):
                if path.exists():
                    logger.warning("%s is cut short or damaged, so it is downloaded again.", path)
                _download(name, path)
    return read_bytes(path)


def split(contents: np.ndarray) -> dict[str, np.ndarray]:
    """The standard contiguous 90/5/5 split."""
    held_out = len(contents) // 20
    dev, test = len(contents) - 2 * held_out, len(contents) - held_out
    return {"train": contents[:dev], "dev": contents[dev:test], "test": contents[test:]}


def _is_whole(name: str, path: Path) -> bool:
    try:
        return _md5(read_bytes(path)) == MD5[name]
    except UsageError:
        return False


def _download(name: str, path: Path) -> None:
    import aiohttp

    url = f"{(os.environ.get('LONGFORMER_JAX_MIRROR') or SOURCE).rstrip('/')}/{name}.zip"
    client = {"timeout": aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=_STALL_SECONDS), "trust_env": True}
    bar = {"desc": f"Downloading {name}", "unit": "B", "unit_scale": True, "disable": None}
    with replacing(path) as draft:
        try:
            files, remote = fsspec.core.url_to_fs(url, client_kwargs=client)
            with TqdmCallback(bar) as progress:
                files.get_file(remote, str(draft), callback=progress)
        except (OSError, ValueError, aiohttp.ClientError) as error:
            if is_disk_full(error):
                raise
            cause = "no such file" if isinstance(error, FileNotFoundError) else first_line(error)
            raise UsageError(f"Could not download {url} ({cause}). {_WAYS_OUT}") from None
        if not zipfile.is_zipfile(draft):
            raise UsageError(f"The download of {url} is not a whole zip file. {_WAYS_OUT}")
        try:
            contents = read_bytes(draft)
        except UsageError:
            raise UsageError(f"The download of {url} does not unpack to one file. {_WAYS_OUT}") from None
        if (found := _md5(contents)) != MD5[name]:
            raise UsageError(f"{url} unpacks to MD5 {found}, not {name}'s {MD5[name]}. {_WAYS_OUT}")
        draft.write_bytes(contents.data)


def _md5(contents: np.ndarray) -> str:
    return hashlib.md5(contents.data, usedforsecurity=False).hexdigest()

"""The named corpora: enwik8 and text8, downloaded once, and Python's own documentation."""

import hashlib
import http.client
import logging
import os
import queue
import threading
import urllib.request
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from longformer_jax.data.byte_files import read_bytes
from longformer_jax.errors import UsageError, is_disk_full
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
    url = f"{(os.environ.get('LONGFORMER_JAX_MIRROR') or SOURCE).rstrip('/')}/{name}.zip"
    with replacing(path) as draft:
        try:
            with _connect(url) as response, draft.open("wb") as file:
                size = int(response.headers.get("Content-Length", 0)) or None
                with tqdm(total=size, desc=f"Downloading {name}", unit="B", unit_scale=True, disable=None) as bar:
                    while block := response.read(2**16):
                        bar.update(file.write(block))
        except (OSError, ValueError, http.client.HTTPException) as error:
            if is_disk_full(error):
                raise
            raise UsageError(f"Could not download {url} ({error}). {_WAYS_OUT}") from None
        if not zipfile.is_zipfile(draft):
            raise UsageError(f"The download of {url} is not a whole zip file. {_WAYS_OUT}")
        try:
            contents = read_bytes(draft)
        except UsageError:
            raise UsageError(f"The download of {url} does not unpack to one file. {_WAYS_OUT}") from None
        if (found := _md5(contents)) != MD5[name]:
            raise UsageError(f"{url} unpacks to MD5 {found}, not {name}'s {MD5[name]}. {_WAYS_OUT}")
        draft.write_bytes(contents.data)


def _connect(url: str) -> Any:
    """Opens the URL in a thread, because a socket's time-out does not cover looking up the name."""
    outcome: queue.Queue[Any] = queue.Queue()

    def attempt() -> None:
        try:
            outcome.put(urllib.request.urlopen(url, timeout=_STALL_SECONDS))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        response = outcome.get(timeout=_CONNECT_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"no answer in {_CONNECT_SECONDS:g} seconds") from None
    if isinstance(response, Exception):
        raise response
    return response


def _md5(contents: np.ndarray) -> str:
    return hashlib.md5(contents.data, usedforsecurity=False).hexdigest()

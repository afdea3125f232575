"""Keeps compiled programs on disk, so that a second start is quick. It is process-wide, so only the commands do it."""

import contextlib
import os

from longformer_jax.files import cache_folder

_MOST_BYTES = 2**31
_LEAST_SECONDS = 0.1  # a start compiles dozens of programs that take less than JAX's default of 1


def use_compilation_cache() -> None:
    """Call it before JAX is imported. JAX's own variables, where set, take precedence."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder() / "compiled"
    with contextlib.suppress(OSError):  # a command must work without it
        folder.mkdir(parents=True, exist_ok=True)
        # JAX writes an entry in place and then its time. One that a kill cut short would never be replaced.
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", str(_LEAST_SECONDS))

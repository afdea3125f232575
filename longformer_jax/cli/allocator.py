"""Keeps a training step's scratch memory mapped from one step to the next.

XLA's CPU back end allocates that memory anew for each step. glibc gives large blocks back to the system at once, and
faulting them in again takes a third of a small model's time. The setting is process-wide, so only the command makes
it; docs/training.md has the same for `train` from Python.
"""

import ctypes
import importlib.util
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_KEPT_BLOCK = 2**29  # a step that needs more is long enough not to notice


def keep_freed_memory() -> None:
    """Call it before JAX starts its threads."""
    has_accelerator_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platform.libc_ver()[0] != "glibc" or has_accelerator_plugin:
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK):
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BLOCK)
        mallopt(_M_ARENA_MAX, 1)  # other arenas cannot hold blocks over 64 MB

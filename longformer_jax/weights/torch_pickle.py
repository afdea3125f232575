"""Reads PyTorch's weight files, in the zip format and the one before version 1.6, without torch.

They are pickles. Only the few names that a dictionary of tensors needs are looked up, each to code of ours, so a file
cannot run anything.
"""

import collections
import dataclasses
import pickle
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from longformer_jax.errors import UsageError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": np.dtype("<f8"),
    "FloatStorage": np.dtype("<f4"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype("<i8"),
    "IntStorage": np.dtype("<i4"),
    "ShortStorage": np.dtype("<i2"),
    "CharStorage": np.dtype("i1"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype("?"),
}
_DAMAGE = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, MemoryError, NotImplementedError),
)


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """A view of a storage. The old format puts the storages after the pickle, so views are made last."""

    key: str
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, storage: bytes) -> np.ndarray:
        size = self.dtype.itemsize
        # This constructor checks that the view lies inside the buffer.
        array = np.ndarray(self.shape, self.dtype, storage, self.offset * size, [n * size for n in self.strides])
        if array.nbytes > len(storage) and array.dtype.kind not in "iub":
            raise ValueError("a tensor is larger than its storage")
        return array


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file, encoding="utf-8")
        self.path = path
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: _Tensor(*storage, offset, shape, strides)  # type: ignore[call-arg]
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return name
        raise UsageError(
            f"{self.path} asks for {f'{module}.{name}'!a}, so it holds more than weights and was not loaded. "
            "If you trust it, open it with transformers and save it as safetensors."
        )

    def persistent_load(self, reference: tuple[Any, ...]) -> tuple[str, np.dtype]:
        _, kind, key, _device, _size, *view = reference
        if any(view):
            raise ValueError("a storage is a view of another")
        self.dtypes[key] = _STORAGE_DTYPES[kind]
        return key, self.dtypes[key]


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        try:
            tensors, storages = _read_zip(file, path) if is_zip else _read_legacy(file, path)
            if not isinstance(tensors, dict) or not all(isinstance(x, _Tensor) for x in tensors.values()):
                raise UsageError(f"{path} is not a dictionary of tensors. Save the model's state_dict() alone.")
            return {str(name): tensor.view(storages[tensor.key]) for name, tensor in tensors.items()}
        except UsageError:
            raise
        except _DAMAGE as error:
            raise UsageError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from None


def _read_zip(file: IO[bytes], path: Path) -> tuple[object, dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]
        if f"{root}/byteorder" in archive.namelist() and archive.read(f"{root}/byteorder") != b"little":
            raise ValueError("it is big-endian")
        with archive.open(f"{root}/data.pkl") as pickled:
            unpickler = _Unpickler(pickled, path)
            tensors = unpickler.load()
        return tensors, {key: archive.read(f"{root}/data/{key}") for key in unpickler.dtypes}


def _read_legacy(file: IO[bytes], path: Path) -> tuple[object, dict[str, bytes]]:
    """Five pickles (a magic number, a version, the platform, the tensors, their storages' keys), then the storages."""
    if _Unpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("it does not start as PyTorch's files do")
    for _ in range(2):
        _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    tensors, storages = unpickler.load(), {}
    for key in _Unpickler(file, path).load():
        size = struct.unpack("<q", file.read(8))[0] * unpickler.dtypes[key].itemsize
        if not 0 <= size <= path.stat().st_size - file.tell():
            raise EOFError("a tensor runs past the end")
        storages[key] = file.read(size)
    return tensors, storages

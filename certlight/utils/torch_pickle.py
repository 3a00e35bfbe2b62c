"""Reads the files of `torch.save` that `torch.load(weights_only=True)` rejects, without running anything from them.

Those are the files of torch before 1.6, and the files that hold objects such as an `argparse.Namespace` beside the
weights. A pickle can call only what `find_class` returns. Here that is a fixed table of constructors of containers and
tensors, and nothing that a file names is imported.
"""

import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_NUMERIC_TYPE_CODES = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
    "pathlib._local": "pathlib",
}
# Training scripts store these beside the weights. They are read as `SkippedObject`.
_SKIPPED_GLOBALS = {
    "argparse.Namespace",
    "types.SimpleNamespace",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.numeric._frombuffer",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "datetime.datetime",
    "datetime.timedelta",
    "builtins.bytes",
    "builtins.bytearray",
    "builtins.complex",
    "builtins.range",
    "builtins.xrange",
    "torch.device",
    "torch.torch_version.TorchVersion",
}


class UnsupportedObjectError(Exception):
    """The pickle refers to a class or function that is not in the table. The message is its qualified name."""


class SkippedObject:
    """Stands for a stored object that is not rebuilt. It only records its constructor's arguments and its state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_zip_checkpoint(archive: zipfile.ZipFile, prefix: str) -> Any:
    """Return the object in a file of torch 1.6 or later, whose records are in the directory `prefix`."""
    storages = _Storages(sum(record.file_size for record in archive.infolist()))
    with archive.open(f"{prefix}/data.pkl") as file:
        contents = _Unpickler(file, storages).load()
    for key in list(storages.unread_keys):
        with archive.open(f"{prefix}/data/{key}") as file:
            storages.read(key, file)
    return contents


def read_legacy_checkpoint(file: IO[bytes], file_size: int) -> Any:
    """Return the object in a file of torch before 1.6.

    The file is five pickles (a magic number, a version, system information, the object, and its storage keys), and then
    each storage's 8-byte length and little-endian values.
    """
    storages = _Storages(file_size)
    *_, contents, keys = (_Unpickler(file, storages).load() for _ in range(5))
    for key in keys:
        file.read(8)
        storages.read(key, file)
    if storages.unread_keys:
        raise EOFError(f"{len(storages.unread_keys)} storages have no data")
    return contents


class _Storages:
    """The storages of one file, as flat tensors. They are allocated during unpickling and filled afterward."""

    def __init__(self, max_bytes: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.buffers: dict[str, memoryview] = {}
        self.unread_keys: set[str] = set()
        self.remaining_bytes = max_bytes

    def allocate_storage(self, key: str, dtype: torch.dtype, length: int) -> Tensor:
        if key not in self.tensors:
            byte_count = length * dtype.itemsize
            if not 0 <= byte_count <= self.remaining_bytes:
                raise EOFError("its tensors are larger than the file")
            self.remaining_bytes -= byte_count
            # NumPy owns the memory, so that no pickle instruction can resize or free it before `read` fills it.
            buffer = np.zeros(byte_count, np.uint8)
            self.buffers[key] = buffer.data
            self.tensors[key] = torch.frombuffer(buffer, dtype=dtype) if length else torch.empty(0, dtype=dtype)
            self.unread_keys.add(key)
        return self.tensors[key]

    def read(self, key: str, file: Any) -> None:
        if file.readinto(self.buffers[key]) != len(self.buffers[key]):
            raise EOFError("it ends inside a tensor")
        self.unread_keys.discard(key)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: _Storages) -> None:
        # Python 2 stored binary data as `str`, and Latin-1 decodes any bytes.
        super().__init__(file, encoding="latin1")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{_MODULE_ALIASES.get(module, module)}.{name}"
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        # A pickle can set attributes on what it receives, so it gets a new class or function each time.
        if qualified_name in _SKIPPED_GLOBALS:
            return type(name, (SkippedObject,), {})
        if qualified_name in _CONSTRUCTORS:
            constructor = _CONSTRUCTORS[qualified_name]
            return lambda *arguments: constructor(*arguments)
        raise UnsupportedObjectError(qualified_name)

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, length, *view = identifier
        storage = self.storages.allocate_storage(key, dtype, length)
        if view and view[0] is not None:  # torch before 0.4 could store a slice of another storage
            _, offset, view_length = view[0]
            return storage[offset : offset + view_length]
        return storage


def _rebuild_tensor(storage: Tensor, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    # `as_strided` rejects a view that exceeds the storage.
    return Tensor.as_strided(storage, size, stride, Tensor.storage_offset(storage) + offset)


def _rebuild_numpy_scalar(dtype: SkippedObject, data: Any) -> Any:
    """Return a numeric NumPy scalar as a Python number. NumPy's own constructor would unpickle an object scalar."""
    with suppress(TypeError, IndexError):
        type_code = dtype.arguments[0]
        byte_order = ">" if dtype.state[1] == ">" else "<"
        if isinstance(type_code, str) and type_code in _NUMERIC_TYPE_CODES:
            return np.frombuffer(_encode_bytes(data) if isinstance(data, str) else data, byte_order + type_code).item()
    return SkippedObject(dtype, data)


def _encode_bytes(text: str, _encoding: str = "latin1") -> bytes:
    """Rebuild `bytes`, which pickle protocol 2 stores as Latin-1 text."""
    return str.encode(text, "latin1")


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "_codecs.encode": _encode_bytes,
    "numpy._core.multiarray.scalar": _rebuild_numpy_scalar,
    "torch.Size": torch.Size,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
}

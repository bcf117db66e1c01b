"""Pickles of plain arrays: loaded without executing code, and written compatibly with NumPy 1."""

import pickle
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.utils.files import open_input_file

MAX_PICKLE_BYTES = 2**30

type ClassSubstitutes = Mapping[tuple[str, str], type]


def load_pickle(path: Path, substitutes: ClassSubstitutes | None = None) -> Any:
    """Load built-in values and NumPy arrays, as pickled by Python 2 or 3 and NumPy 1 or 2.

    Args:
        path: The file to read.
        substitutes: Maps the (module, name) of any other class to a harmless class that receives
            its state.

    Raises:
        PolarrigError: The file is unreadable or damaged, or references any other global. That
            global is neither imported nor called.
    """
    try:
        with open_input_file(path, MAX_PICKLE_BYTES) as file:
            return _RestrictedUnpickler(file, path, substitutes or {}).load()
    except PolarrigError:
        raise
    except Exception as error:  # The pickle module may raise any exception on corrupt data.
        raise PolarrigError(
            f"{path} is not a pickle, or is damaged ({error}). Copy it again from its source."
        ) from error


def encode_pickle(value: object) -> bytes:
    """Pickle `value` so that its arrays reference only globals that every NumPy version has.

    Raises:
        TypeError: `value` contains a NumPy scalar.
    """
    with BytesIO() as file:
        _PortablePickler(file, protocol=4).dump(value)
        return file.getvalue()


class _PortablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy 2 would reference `numpy._core`, which most releases of NumPy 1 lack.
        if isinstance(value, np.ndarray):
            return np.ndarray, ((0,), "b"), value.__reduce__()[2]
        if isinstance(value, np.generic):
            raise TypeError(f"Cannot pickle the NumPy scalar {value!r}; expected a Python number.")
        return NotImplemented


class _SafeArray(np.ndarray):
    """Substitute for `numpy.ndarray`, whose constructor can read raw bytes as object pointers."""

    def __new__(cls, *_: object) -> Any:
        return np.empty(0)


def _reconstruct_dtype(code: str, *_: object) -> np.dtype:
    dtype = np.dtype(code, copy=True)
    if dtype.kind == "V":
        raise ValueError("it contains a structured array")
    return dtype


def _reconstruct_scalar(dtype: np.dtype, data: bytes | str) -> Any:
    return np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)[0]


def _reconstruct_from_buffer(
    data: bytes,
    dtype: np.dtype,
    shape: tuple[int, ...],
    order: Any,
    axis_order: tuple[int, ...] | None = None,
) -> Any:
    # Under protocol 5, NumPy stores a transposed array in memory order, with its `axis_order`.
    if axis_order is not None:
        return np.frombuffer(data, dtype).reshape(shape).transpose(axis_order)
    return np.frombuffer(data, dtype).reshape(shape, order=order)


_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _SafeArray,
    ("numpy", "dtype"): _reconstruct_dtype,
    ("numpy.core.multiarray", "_reconstruct"): _SafeArray,
    ("numpy.core.multiarray", "scalar"): _reconstruct_scalar,
    ("numpy.core.numeric", "_frombuffer"): _reconstruct_from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
    ("copyreg", "_reconstructor"): lambda cls, *_: object.__new__(cls),
    ("collections", "OrderedDict"): dict,
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "object"): object,
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("builtins", "slice"): slice,
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that resolves only `_ALLOWED_GLOBALS` and the caller's substitutes."""

    def __init__(self, file: Any, path: Path, substitutes: ClassSubstitutes) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 stored array data as `str`.
        self._path = path
        self._allowed_globals = {**_ALLOWED_GLOBALS, **substitutes}

    def find_class(self, module: str, name: str) -> Any:
        canonical_module = _PYTHON_2_MODULES.get(module, module)
        key = canonical_module.replace("numpy._core", "numpy.core"), name
        if key not in self._allowed_globals:
            raise PolarrigError(
                f"{self._path} was not loaded: it would run code ({module}.{name}). "
                "Use the original published file, or one that contains only arrays."
            )
        return self._allowed_globals[key]

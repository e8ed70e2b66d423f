"""Reading .npy and raw .bin tensors as people really have them. Pickles are never loaded."""

import ast
import math
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opbench import blocks
from opbench.errors import OpbenchError
from opbench.formats import BFLOAT16, FLOAT64, FORMATS, Array, Format, Shape, format_of, store, widen

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000
MAX_RANK = 16


def shape_text(shape: Shape) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def same_elements(found: Shape, wanted: Shape) -> bool:
    """Whether `found` is `wanted`, flat, or with other axes of length 1. Nothing is broadcast."""
    squeezed = [size for size in found if size != 1]
    return math.prod(found) == math.prod(wanted) and (
        len(found) == 1 or squeezed == [size for size in wanted if size != 1]
    )


@dataclass(frozen=True)
class TensorFile:
    """A checked file whose values have not been read yet."""

    path: Path
    shape: Shape
    # The format that holds the file's values: float64 for integers.
    format: Format
    # As laid out on disk.
    file_dtype: np.dtype[Any]
    offset: int = 0
    fortran_order: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_flat(self, span: slice) -> Array:
        """A stretch of the elements in row-major order, as a stored tensor."""
        try:
            if self.fortran_order:
                mapped = np.memmap(self.path, self.file_dtype, "r", self.offset, self.shape, "F")
                raw = np.asarray(mapped[np.unravel_index(np.arange(span.start, span.stop), self.shape)])
            else:
                start = self.offset + span.start * self.file_dtype.itemsize
                raw = np.fromfile(self.path, self.file_dtype, span.stop - span.start, offset=start)
        except (OSError, ValueError) as error:
            raise OpbenchError(f"{self.path}: cannot read: {error}") from None
        if raw.size != span.stop - span.start:
            raise OpbenchError(f"{self.path}: the file shrank while it was being read")
        return raw.astype(self.format.storage, copy=False)

    def read(self, fmt: Format | None = None) -> Array:
        """The whole stored tensor, rounded once to `fmt` if that is given."""
        flat = np.empty(self.size, (fmt or self.format).storage)
        for span in blocks.spans(self.size, 16 * blocks.BLOCK_ELEMENTS):
            flat[span] = convert(self.read_flat(span), fmt or self.format)
        return flat.reshape(self.shape)


def convert(stored: Array, fmt: Format) -> Array:
    """A stored tensor in another format, rounded to nearest."""
    if format_of(stored) == fmt:
        return stored
    with np.errstate(invalid="ignore"):
        return store(widen(stored, np.float64) if stored.itemsize != 4 else stored, fmt)


def open_tensor(path: Path, stated: Format | None = None, shape: Shape | None = None) -> TensorFile:
    """Check a file against the dtype and shape that the caller states, where it states them.

    A .npy file keeps its own dtype and shape; `stated` only says whether 16 raw bits are bfloat16.
    """
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OpbenchError(f"{path}: not a regular file")
        with open(path, "rb") as stream:
            if stream.read(len(_MAGIC)) == _MAGIC:
                tensor = _open_npy(path, stream, stated)
            elif path.suffix.lower() in (".npy", ".npz", ".pt", ".pth", ".pkl"):
                raise OpbenchError(f"{path}: not a .npy file; save one array with np.save, or raw bytes as .bin")
            else:
                tensor = _open_raw(path, status.st_size, stated, shape)
    except (OSError, ValueError) as error:
        raise OpbenchError(f"{path}: cannot read: {getattr(error, 'strerror', None) or error}") from None
    expected = tensor.offset + tensor.size * tensor.file_dtype.itemsize
    if status.st_size != expected:
        raise OpbenchError(
            f"{path}: expected {expected} bytes for {tensor.format.name} {shape_text(tensor.shape)}, "
            f"found {status.st_size} bytes"
        )
    if shape is not None and not same_elements(tensor.shape, shape):
        itemsize = tensor.file_dtype.itemsize
        raise OpbenchError(
            f"{path}: expected shape {shape_text(shape)} ({math.prod(shape) * itemsize} bytes), "
            f"found {shape_text(tensor.shape)} ({tensor.size * itemsize} bytes)"
        )
    return tensor


def _open_raw(path: Path, size: int, stated: Format | None, shape: Shape | None) -> TensorFile:
    if stated is None:
        raise OpbenchError(f"{path}: a raw file does not say its dtype; state it")
    whole = (-(-size // stated.itemsize),)
    return TensorFile(path, whole if shape is None else shape, stated, np.dtype(stated.storage).newbyteorder("<"))


def _open_npy(path: Path, stream: BinaryIO, stated: Format | None) -> TensorFile:
    # NumPy's public header readers stop at version 2, and np.load hides how many bytes were expected.
    version = stream.read(2)
    if len(version) == 2 and version[0] not in (1, 2, 3):
        raise OpbenchError(f"{path}: .npy version {version[0]} is not one of 1, 2 and 3")
    field = 2 if version[:1] == b"\x01" else 4
    length = int.from_bytes(stream.read(field), "little")
    offset = len(_MAGIC) + 2 + field + length
    text = stream.read(min(length, _LONGEST_HEADER))
    if length <= _LONGEST_HEADER and stream.tell() < offset:
        raise OpbenchError(f"{path}: truncated header: expected {offset} bytes or more, found {stream.tell()} bytes")
    try:
        header = ast.literal_eval(text.decode().strip())
        shape, order, description = header["shape"], header["fortran_order"], header["descr"]
        if not (isinstance(shape, tuple) and all(type(size) is int and size >= 0 for size in shape)):
            raise ValueError
        if len(shape) > MAX_RANK or not isinstance(order, bool):
            raise ValueError
        dtype = np.dtype(description if isinstance(description, str) else "V1")
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise OpbenchError(f"{path}: the .npy header is damaged") from None
    fmt, file_dtype = _values_of(path, dtype, stated)
    return TensorFile(path, shape, fmt, file_dtype, offset, order and sum(size > 1 for size in shape) > 1)


def _values_of(path: Path, dtype: np.dtype[Any], stated: Format | None) -> tuple[Format, np.dtype[Any]]:
    if dtype.hasobject:
        raise OpbenchError(f"{path}: holds pickled Python objects, which are never loaded")
    if dtype.kind == "f" and dtype.name in FORMATS:
        return FORMATS[dtype.name], dtype
    if dtype.kind in "Vu" and dtype.itemsize == 2 and dtype.names is None:
        if stated != BFLOAT16:
            raise OpbenchError(f"{path}: holds raw 16-bit values ({dtype.str}); if they are bfloat16, state that dtype")
        return BFLOAT16, dtype if dtype.kind == "u" else np.dtype("<u2")
    if dtype.kind in "iub":
        return FLOAT64, dtype
    raise OpbenchError(f"{path}: dtype {dtype.str} is not a real number type")


def write_raw(stream: BinaryIO, stored: Array) -> None:
    """Headerless, row-major and little-endian, as Ascend's samples lay tensors out."""
    stream.write(np.ascontiguousarray(stored, stored.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)

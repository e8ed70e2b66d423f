"""Reading .npy and raw .bin tensors as people really have them. Pickles are never loaded."""

import ast
import itertools
import math
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import BFLOAT16, FLOAT64, FORMATS, Array, Format, Shape, format_of, store, widen
from opbench.errors import OpbenchError, shorten

_MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 10_000
_PLAIN_DTYPE = re.compile(r"[<>|=]?(f[248]|[iu][1248]|b1|V2)")
MAX_RANK = 16
Box = tuple[slice, ...]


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

    @property
    def holds_integers(self) -> bool:
        return self.format == FLOAT64 and self.file_dtype.kind != "f"

    def read_box(self, shape: Shape, box: Box) -> Array:
        """One of `boxes(shape)`, stored. `shape` is the file's own but for axes of length 1, or any if row-major."""
        if self.fortran_order:
            shape, box = shape[::-1], box[::-1]
        raw = np.empty([span.stop - span.start for span in box], self.file_dtype)
        # From this axis on, the box is one run of bytes.
        run = max((axis for axis, size in enumerate(shape) if raw.shape[axis] < size), default=0)
        strides = [math.prod(shape[axis + 1 :]) * raw.itemsize for axis in range(len(shape))]
        starts = [self.offset + box[run].start * strides[run]]
        for span, stride in zip(box[:run], strides, strict=False):
            starts = [start + step * stride for start in starts for step in range(span.start, span.stop)]
        try:
            with open(self.path, "rb") as stream:
                for start, row in zip(starts, raw.reshape(len(starts), -1).view(np.uint8), strict=True):
                    stream.seek(start)
                    if stream.readinto(row.data) != row.size:
                        raise OpbenchError(f"{self.path}: the file shrank while it was being read")
        except OSError as error:
            raise OpbenchError(f"{self.path}: cannot read: {error.strerror}") from None
        return (raw.T if self.fortran_order else raw).astype(self.format.storage, order="C", copy=False)

    def read(self, fmt: Format | None = None) -> Array:
        """The whole stored tensor, rounded once to `fmt` if that is given."""
        shape = self.shape if self.fortran_order else (self.size,)
        tensor = np.empty(shape, (fmt or self.format).storage)
        for box in boxes(shape):
            tensor[box] = convert(self.read_box(shape, box), fmt or self.format)
        return tensor.reshape(self.shape)


def boxes(shape: Shape) -> list[Box]:
    """Blocks that cover a shape and are long at both ends, so that they read fast in row- and column-major order."""
    extents = [1] * len(shape)
    for end in itertools.cycle((-1, 0)):
        growing = [axis for axis, size in enumerate(shape) if extents[axis] < size]
        if not growing or math.prod(extents) >= 2 * blocks.BLOCK_ELEMENTS:
            break
        axis = growing[end]
        extents[axis] = min(2 * extents[axis], shape[axis])
    return list(itertools.product(*map(blocks.spans, shape, extents)))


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
            start = stream.read(len(_MAGIC))
            if start == _MAGIC or (_MAGIC.startswith(start) and path.suffix.lower() == ".npy"):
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
        shape, order, description = _header_fields(text)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise OpbenchError(f"{path}: the .npy header is damaged") from None
    if len(shape) > MAX_RANK:
        raise OpbenchError(f"{path}: has {len(shape)} dimensions; the most is {MAX_RANK}")
    fmt, file_dtype = _values_of(path, description, stated)
    is_transposed = order and sum(size > 1 for size in shape) > 1 and 0 not in shape
    return TensorFile(path, shape, fmt, file_dtype, offset, is_transposed)


def _header_fields(text: bytes) -> tuple[Shape, bool, str]:
    # Python 2 wrote sizes as 3L. No number type has a backslash, which could make the parser warn.
    header = ast.literal_eval(re.sub(r"(?<=\d)L\b|\\", "", text.decode("latin-1")).strip())
    shape, order = header["shape"], header["fortran_order"]
    if not (isinstance(shape, tuple) and all(type(size) is int and size >= 0 for size in shape)):
        raise ValueError
    if not isinstance(order, bool) or math.prod(filter(None, shape)) >= 2**59:
        raise ValueError
    return shape, order, str(header["descr"])


def _values_of(path: Path, description: str, stated: Format | None) -> tuple[Format, np.dtype[Any]]:
    if "|O" in description:
        raise OpbenchError(f"{path}: holds pickled Python objects, which are never loaded")
    if not _PLAIN_DTYPE.fullmatch(description):
        raise OpbenchError(f"{path}: dtype {shorten(description)} is not float16, float32, float64 or an integer type")
    dtype = np.dtype(description)
    if dtype.kind == "f":
        return FORMATS[dtype.name], dtype
    # np.save writes bfloat16 as V2, and PyTorch users view it as int16 or uint16.
    if dtype.itemsize == 2 and stated == BFLOAT16:
        return BFLOAT16, np.dtype(">u2" if description[0] == ">" else "<u2")
    if dtype.itemsize == 2 and dtype.kind != "i":
        raise OpbenchError(f"{path}: holds raw 16-bit values ({dtype.str}); if they are bfloat16, state that dtype")
    return FLOAT64, dtype


def write_raw(stream: BinaryIO, stored: Array) -> None:
    """Headerless, row-major and little-endian, as Ascend's samples lay tensors out."""
    stream.write(np.ascontiguousarray(stored, stored.dtype.newbyteorder("<")).reshape(-1).view(np.uint8).data)

"""NumPy's .npy files, and .npz archives of them."""

import io
import math
import tokenize
import warnings
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from opbench.arrays.files.tensor import MAX_RANK, TensorFile, check_size, choose, meaning
from opbench.arrays.formats import Format
from opbench.errors import OpbenchError, shorten

MAGIC = np.lib.format.MAGIC_PREFIX
# NumPy refuses a header of over 10,000 bytes.
_LONGEST_HEADER = 1 << 14
# Version 3 differs from 2 only in how the names of fields are encoded.
_HEADER_READERS = {1: np.lib.format.read_array_header_1_0} | dict.fromkeys((2, 3), np.lib.format.read_array_header_2_0)


def open_npy(path: Path, stream: IO[bytes], size: int, stated: Format | None, name: str | None = None) -> TensorFile:
    label = path if name is None else f"{path}:{name}"
    # np.save gives float8_e5m2 a type that NumPy cannot read back.
    header = io.BytesIO(stream.read(_LONGEST_HEADER).replace(b"f1'", b"V1'", 1))
    try:
        version, _ = np.lib.format.read_magic(header)
        if version not in _HEADER_READERS:
            raise OpbenchError(f"{label}: .npy version {version} is not one of 1, 2 and 3")
        with warnings.catch_warnings(action="ignore"):
            shape, order, dtype = _HEADER_READERS[version](header)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError, RecursionError, MemoryError) as error:
        fault = f"cut short: found {size} bytes" if "EOF:" in str(error) and size < _LONGEST_HEADER else "damaged"
        raise OpbenchError(f"{label}: the .npy header is {fault}") from None
    if not all(type(each) is int and each >= 0 for each in shape) or math.prod(filter(None, shape)) >= 2**59:
        raise OpbenchError(f"{label}: the .npy header is damaged")
    if len(shape) > MAX_RANK:
        raise OpbenchError(f"{label}: has {len(shape)} dimensions; the most is {MAX_RANK}")
    if dtype.hasobject:
        raise OpbenchError(f"{label}: holds pickled Python objects, which are never loaded")
    if (
        dtype.kind not in "fiubV"
        or dtype.names
        or dtype.shape
        or not 0 < dtype.itemsize <= (2 if dtype.kind == "V" else 8)
    ):
        raise OpbenchError(f"{label}: dtype {shorten(dtype.str)} is not float16, float32, float64 or an integer type")
    is_transposed = order and sum(each > 1 for each in shape) > 1 and 0 not in shape
    tensor = TensorFile(path, shape, *meaning(str(label), dtype, stated), header.tell(), is_transposed, name)
    return check_size(tensor, size)


def open_npz(path: Path, name: str | None, stated: Format | None) -> TensorFile:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
            name = choose(path, name, members)
            with archive.open(members[name]) as stream:
                tensor = open_npy(path, stream, members[name].file_size, stated, name)
                stream.seek(tensor.offset)
                return replace(tensor, loaded=np.frombuffer(stream.read(), tensor.file_dtype, tensor.size))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise OpbenchError(f"{path}: not a sound .npz file: {error}") from None

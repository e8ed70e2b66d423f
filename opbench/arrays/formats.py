"""Number formats as data, with rounding and ULP.

A *stored* tensor is an array of its format's `storage` dtype. NumPy has no bfloat16, so that is uint16 bits.
Arithmetic happens on *carriers*: float32 or float64 arrays that hold the same values.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Format:
    name: str
    storage: str
    itemsize: int
    mantissa_bits: int
    max_exponent: int

    @property
    def unit_roundoff(self) -> float:
        return 2.0 ** -(self.mantissa_bits + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.max_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * 2.0**-self.mantissa_bits

    @property
    def largest(self) -> float:
        return (2 - 2.0**-self.mantissa_bits) * 2.0**self.max_exponent

    @property
    def overflow_threshold(self) -> float:
        """The smallest magnitude that rounds to infinity."""
        return (2 - self.unit_roundoff) * 2.0**self.max_exponent

    def holds(self, other: "Format") -> bool:
        """Whether every value of `other` is a value of this format."""
        return self.mantissa_bits >= other.mantissa_bits and self.max_exponent >= other.max_exponent


FLOAT16 = Format("float16", "float16", 2, 10, 15)
BFLOAT16 = Format("bfloat16", "uint16", 2, 7, 127)
FLOAT32 = Format("float32", "float32", 4, 23, 127)
FLOAT64 = Format("float64", "float64", 8, 52, 1023)
# What matrix units keep of an operand, and of a float8 sum. No tensor is stored in these.
TF32 = Format("tf32", "float32", 4, 10, 127)
FP22 = Format("fp22", "float32", 4, 13, 127)
TENSOR_FORMATS = {each.name: each for each in (FLOAT16, BFLOAT16, FLOAT32)}
FORMATS = {**TENSOR_FORMATS, "float64": FLOAT64}
_BY_STORAGE = {np.dtype(each.storage): each for each in FORMATS.values()}
_EXPONENT_FIELD: dict[int, Any] = {4: np.int32(0x7F800000), 8: np.int64(0x7FF0000000000000)}
_REBIAS = np.float32(2.0**112)
_SUBNORMAL = np.uint32(1 << 13).view(np.float32)


def format_of(stored: Array) -> Format:
    return _BY_STORAGE[stored.dtype]


def widen(stored: Array, carrier: type[np.floating[Any]] = np.float32) -> Array:
    """A new C-ordered carrier with the exact values of a stored tensor."""
    if stored.dtype == np.float16 and stored.size > 2048:
        return _widen_float16(stored).astype(carrier, copy=False)
    if stored.dtype == np.uint16:
        bits = stored.astype(np.uint32, order="C")
        bits <<= np.uint32(16)
        return bits.view(np.float32).astype(carrier, copy=False)
    return stored.astype(carrier, order="C")


def _widen_float16(stored: Array) -> Array:
    """Same values as astype(float32), which is several times slower."""
    signed = stored.view(np.int16)
    # The shortcut misreads Inf and NaN, and subnormals too if some library has made the CPU flush them.
    if signed.max() >= 0x7C00 or stored.view(np.uint16).max() >= 0xFC00 or not _SUBNORMAL * _REBIAS:
        return stored.astype(np.float32, order="C")
    bits = signed.astype(np.int32, order="C")
    bits <<= 13
    bits &= np.int32(~0x70000000)
    values = bits.view(np.float32)
    values *= _REBIAS
    return values


def binade(values: Array, fmt: Format) -> Array:
    """The power of two at or below each magnitude, kept within the format's normal range."""
    field = _EXPONENT_FIELD[values.itemsize]
    powers = np.asarray(values.view(field.dtype) & field).view(values.dtype)
    return powers.clip(fmt.smallest_normal, 2.0**fmt.max_exponent, out=powers)


def ulp(values: Array, fmt: Format, times: float = 1.0) -> Array:
    """The spacing of the format at each value, times a number."""
    spacing = binade(values, fmt)
    spacing *= times * 2.0**-fmt.mantissa_bits
    return spacing


def round_to(values: Any, fmt: Format, *, truncate: bool = False, saturate: bool = False) -> Array:
    """Round a carrier once to `fmt`. The result is a carrier of the same dtype, or `values` itself.

    Saturation is the Ascend mode: infinities become the largest value and NaN becomes zero.
    """
    rounded = np.asarray(values)
    if np.finfo(rounded.dtype).nmant > fmt.mantissa_bits:
        with np.errstate(all="ignore"):
            rounded = _round(np.atleast_1d(rounded), fmt, truncate).reshape(rounded.shape)
    if saturate:
        return np.asarray(np.nan_to_num(rounded, nan=0.0, posinf=fmt.largest, neginf=-fmt.largest))
    return rounded


def _round(values: Array, fmt: Format, truncate: bool) -> Array:
    if fmt == BFLOAT16 and values.itemsize == 4:
        return _round_to_high_half(values, truncate)
    size = np.abs(values)
    if truncate:
        spacing = ulp(values, fmt)
        size = np.where(np.isinf(size), size, np.minimum(np.floor(size / spacing) * spacing, fmt.largest))
    else:
        # Next to this constant the carrier's spacing is the format's, so the hardware does the rounding.
        magic = binade(values, fmt)
        magic *= 2.0 ** (np.finfo(values.dtype).nmant - fmt.mantissa_bits)
        size += magic
        size -= magic
        if not size.max(initial=0) <= fmt.largest:
            size[size > fmt.largest] = np.inf
    return np.copysign(size, values, out=size)


def _round_to_high_half(values: Array, truncate: bool) -> Array:
    bits = values.view(np.uint32)
    if truncate:
        rounded = bits & np.uint32(0xFFFF0000)
    else:
        rounded = bits >> np.uint32(16)
        rounded &= np.uint32(1)
        rounded += np.uint32(0x7FFF)
        rounded += bits
        rounded &= np.uint32(0xFFFF0000)
    result = rounded.view(np.float32)
    if np.isnan(values.max(initial=0)):
        result[np.isnan(values)] = np.nan
    return result


def store(values: Any, fmt: Format, *, truncate: bool = False, saturate: bool = False) -> Array:
    """Round a carrier once to `fmt` and return it as a stored tensor."""
    carrier = np.asarray(values)
    if carrier.ndim == 0:
        return store(carrier.reshape(1), fmt, truncate=truncate, saturate=saturate).reshape(())
    with np.errstate(all="ignore"):
        if truncate or saturate or fmt == BFLOAT16:
            carrier = round_to(carrier, fmt, truncate=truncate, saturate=saturate)
        if fmt == BFLOAT16:
            return (carrier.astype(np.float32, copy=False).view(np.uint32) >> np.uint32(16)).astype(np.uint16)
        if fmt == FLOAT16 and carrier.size > 2048:
            return _store_float16(carrier)
        return carrier.astype(fmt.storage, copy=False)


def _store_float16(values: Array) -> Array:
    """Same bits as astype(float16), which is several times slower, and far slower on subnormals."""
    size = np.abs(values)
    if not size.max() < FLOAT16.overflow_threshold:
        return values.astype(np.float16)
    field = _EXPONENT_FIELD[values.itemsize]
    fraction_bits = np.finfo(values.dtype).nmant
    dropped = fraction_bits - FLOAT16.mantissa_bits
    lowest = int(np.array(FLOAT16.smallest_normal, values.dtype).view(field.dtype))
    exponent = size.view(field.dtype) & field
    exponent.clip(field.dtype.type(lowest), field, out=exponent)
    exponent += dropped << fraction_bits
    # After this add, the low bits of `size` count float16 steps from the start of the binade below.
    size += exponent.view(values.dtype)
    exponent >>= dropped
    exponent += size.view(field.dtype)
    bits = exponent.astype(np.uint16)
    bits -= np.uint16(((lowest + (dropped << fraction_bits)) >> dropped) & 0xFFFF)
    sign = np.signbit(values).astype(np.uint16)
    sign *= np.uint16(0x8000)
    bits |= sign
    return bits.view(np.float16)


def poisoned(shape: Shape, fmt: Format) -> Array:
    """A stored tensor of NaN, so that an element that is never written shows."""
    return np.full(shape, 0x7FC0 if fmt == BFLOAT16 else np.nan, fmt.storage)

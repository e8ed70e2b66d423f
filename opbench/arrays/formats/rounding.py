"""Rounding a carrier to a format, and the format's spacing."""

from typing import Any

import numpy as np

from opbench.arrays.formats.table import FLOAT32, Array, Format, Has

EXPONENT_FIELD: dict[int, Any] = {4: np.int32(0x7F800000), 8: np.int64(0x7FF0000000000000)}
FRACTION_BITS = {2: 10, 4: 23, 8: 52}
_FLOAT32_MIN_EXPONENT = -126


def binade(values: Array, fmt: Format) -> Array:
    """The power of two at or below each magnitude, kept within the format's normal range."""
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    field = EXPONENT_FIELD[values.itemsize]
    powers: Array = np.asarray(values.view(field.dtype) & field).view(values.dtype)
    powers.clip(fmt.smallest_normal, 2.0**fmt.max_exponent, out=powers)
    return powers


def ulp(values: Array, fmt: Format, times: float = 1.0) -> Array:
    """The spacing of the format at each value, times a number."""
    if fmt.is_integer:
        return np.full(values.shape, times)
    spacing = binade(values, fmt)
    spacing *= times * 2.0**-fmt.mantissa_bits
    return spacing


def round_to(values: Any, fmt: Format, *, truncate: bool = False, saturate: bool = False) -> Array:
    """Round a carrier once to `fmt`. The result is a carrier of the same dtype, or `values` itself.

    Integers rounded to a float format come back as float64. What is too large becomes an infinity, or else NaN, or else
    the largest value. Saturation is the Ascend mode: it becomes the largest value, and NaN becomes zero.
    """
    carrier = np.asarray(values)
    with np.errstate(all="ignore"):
        if fmt.is_integer:
            return to_integers(carrier, fmt, truncate, saturate).astype(carrier.dtype)
        if carrier.dtype.kind != "f":
            carrier = _integers_as_floats(carrier, fmt)
        if saturate:
            top = min(fmt.largest, float(np.finfo(carrier.dtype).max))
            carrier = np.asarray(np.nan_to_num(carrier).clip(max(fmt.lowest, -top), top), carrier.dtype)
        if FRACTION_BITS[carrier.itemsize] <= fmt.mantissa_bits:
            return carrier
        if fmt is FLOAT32 and not truncate:
            return carrier.astype(np.float32).astype(carrier.dtype)
        return _round(np.atleast_1d(carrier), fmt, truncate).reshape(carrier.shape)


def to_integers(values: Array, fmt: Format, truncate: bool, saturate: bool) -> Array:
    """A stored integer tensor. Floats out of range saturate, as on accelerators; integers wrap unless told not to."""
    if fmt.bits == 1:
        return np.asarray(values != 0)
    if values.dtype.kind != "f":
        return np.asarray(values.astype(np.int64).clip(fmt.lowest, fmt.largest) if saturate else values).astype(
            fmt.storage, copy=False
        )
    whole = np.asarray(np.trunc(values) if truncate else np.rint(values))
    # The largest integer may be no float, but the power of two after it is.
    limit = float(fmt.largest + 1)
    if fmt.lowest <= whole.min(initial=0) and whole.max(initial=0) < limit:
        return whole.astype(fmt.storage)
    too_large = whole >= limit
    stored: Array = np.asarray(np.where(too_large | np.isnan(whole), 0, whole).clip(fmt.lowest, None), fmt.storage)
    stored[too_large] = fmt.largest
    return stored


def _integers_as_floats(values: Array, fmt: Format) -> Array:
    """float64 values that round to `fmt` as the integers themselves would."""
    if values.itemsize == 8 and fmt.bits < 64:
        # One odd bit stands for all those that float64 would drop.
        dropped = values & 0x7FF
        is_long = (values > 2**53) | (values < -(2**53))
        values = np.where(is_long & (dropped != 0), (values - dropped) | 0x800, values)
    return values.astype(np.float64)


def _round(values: Array, fmt: Format, truncate: bool) -> Array:
    if Has.ZERO not in fmt.has:
        return _round_to_power_of_two(values, fmt, truncate)
    if values.itemsize == 4 and fmt.min_exponent == _FLOAT32_MIN_EXPONENT:
        return _drop_low_bits(values, FRACTION_BITS[4] - fmt.mantissa_bits, truncate)
    size: Array = np.abs(values)
    if truncate:
        spacing = ulp(values, fmt)
        size = np.where(np.isinf(size), size, np.minimum(np.floor(size / spacing) * spacing, fmt.largest))
    else:
        # Next to this constant the carrier's spacing is the format's, so the hardware does the rounding.
        magic = binade(values, fmt)
        magic *= 2.0 ** (FRACTION_BITS[values.itemsize] - fmt.mantissa_bits)
        size += magic
        size -= magic
    if not size.max(initial=0) <= fmt.largest:
        size[size > fmt.largest] = np.inf if fmt.has_infinity else np.nan if fmt.has_nan else fmt.largest
        if not fmt.has_nan:
            size[np.isnan(size)] = 0
    np.copysign(size, values, out=size)
    if Has.MINUS_ZERO not in fmt.has:
        size += 0.0
    return size


def _round_to_power_of_two(values: Array, fmt: Format, truncate: bool) -> Array:
    """For a format that is an exponent alone. Ties go up, and what is not positive becomes NaN."""
    fraction, exponent = np.frexp(values.astype(np.float64))
    powers = np.ldexp(np.where(truncate | (fraction < 0.75), 0.5, 1.0), exponent)
    powers = powers.clip(fmt.lowest, fmt.largest if truncate else None)
    return np.where((values > 0) & (values < np.inf) & (powers <= fmt.largest), powers, np.nan).astype(values.dtype)


def _drop_low_bits(values: Array, count: int, truncate: bool) -> Array:
    """Round float32 values to a format with the same exponents."""
    bits, low = values.view(np.uint32), np.uint32((1 << count) - 1)
    if truncate:
        rounded = bits & ~low
    else:
        rounded = bits >> np.uint32(count)
        rounded &= np.uint32(1)
        rounded += low >> np.uint32(1)
        rounded += bits
        rounded &= ~low
    result: Array = rounded.view(np.float32)
    if np.isnan(values.max(initial=0)):
        result[np.isnan(values)] = np.nan
    return result

"""Sums in a given order, rounded to a format at every step."""

from itertools import pairwise

import numpy as np

from opbench.arrays.formats import FLOAT32, FP22, Array, Format, round_to, ulp

# From this many independent sums on, one vector add a step beats NumPy's accumulate.
_WIDE = 256
_SHORTEST_PAIRED = 256


def _is_narrower(fmt: Format, carrier: Array) -> bool:
    return fmt.mantissa_bits < np.finfo(carrier.dtype).nmant


def prefix_sums(terms: Array, axis: int, fmt: Format, carry: Array | None = None, saturate: bool = False) -> Array:
    """Every prefix along `axis`, in a new carrier like `terms`. `carry` seeds the first add."""
    sums = np.array(terms)
    steps = np.moveaxis(sums, axis, 0)
    if carry is not None:
        steps[0] += carry
    if _is_narrower(fmt, sums):
        _accumulate_narrow(steps[:, None], fmt, saturate)
    elif steps.ndim > 1 and steps.shape[-1] >= _WIDE and steps.strides[-1] == steps.itemsize:
        for previous, current in pairwise(steps):
            current += previous
    else:
        np.add.accumulate(sums, axis=axis, out=sums)
    return sums


def _accumulate_narrow(steps: Array, fmt: Format, saturate: bool) -> None:
    if fmt.bits == 16 and not saturate and np.array_equal(steps, halves := steps.astype(fmt.numpy_dtype)):
        steps[...] = np.add.accumulate(halves, axis=0)
        return
    steps[0] = round_to(steps[0], fmt, saturate=saturate)
    for previous, current in pairwise(steps):
        current[...] = round_to(previous + current, fmt, saturate=saturate)


def sum_rows(terms: Array, fmt: Format, carry: Array, saturate: bool = False) -> Array:
    """((carry + row 0) + row 1) + ... of a two-dimensional carrier."""
    # add.reduce goes row by row only when the columns are the inner loop.
    if _is_narrower(fmt, terms) or terms.shape[1] < 2:
        return np.array(prefix_sums(terms, 0, fmt, carry, saturate)[-1])
    stacked = np.empty((len(terms) + 1, terms.shape[1]), terms.dtype)
    stacked[0], stacked[1:] = carry, terms
    return np.asarray(np.add.reduce(stacked, axis=0))


def tree_sum(terms: Array, axis: int) -> Array:
    """Adjacent pairs in float32, then pairs of those. The axis stays, with a length of 1."""
    sums = np.moveaxis(terms, axis, 0).astype(np.float32)
    while len(sums) > 1:
        sums = np.concatenate([sums[0:-1:2] + sums[1::2], sums[len(sums) // 2 * 2 :]])
    return np.moveaxis(sums, 0, axis).astype(np.float64)


def running_totals(terms: Array) -> Array:
    """np.cumsum along the last axis. In float64 the order hardly matters, and scanning pairs is twice as fast."""
    if terms.shape[-1] < _SHORTEST_PAIRED:
        return np.cumsum(terms, axis=-1)
    totals = np.empty(terms.shape, terms.dtype)
    totals[..., 1::2] = pairs = running_totals(terms[..., 0:-1:2] + terms[..., 1::2])
    totals[..., 0] = terms[..., 0]
    np.add(pairs[..., : (terms.shape[-1] - 1) // 2], terms[..., 2::2], out=totals[..., 2::2])
    return totals


def narrow_scan(terms: Array, axis: int, fmt: Format, step: int = 1) -> Array:
    """Prefix sums of float64 terms, with the running sum kept in `fmt`, or carried in it after every `step` terms."""
    if step == 1:
        held = terms if fmt == FLOAT32 else round_to(terms, fmt)
        return prefix_sums(held.astype(np.float32), axis, fmt).astype(np.float64)
    sums = np.array(terms)
    steps, carry = np.moveaxis(sums, axis, 0), np.zeros(1)
    for start in range(0, len(steps), step):
        tile = steps[start : start + step]
        tile[...] = np.cumsum(tile, axis=0) + carry
        carry = round_to(tile[-1:], fmt)
    return sums


def narrow_product(a: Array, b: Array, fmt: Format, step: int) -> Array:
    """a @ b in float64, with the accumulator rounded to `fmt` after every `step` terms."""
    total = a[..., :0] @ b[..., :0, :]
    if fmt == FP22:
        return _truncating_product(a, b, total)
    for start in range(0, a.shape[-1], step):
        left, right = a[..., start : start + step], b[..., start : start + step, :]
        total = round_to(total + (left * right if step == 1 else left @ right), fmt)
    return np.asarray(total)


def _truncating_product(a: Array, b: Array, total: Array) -> Array:
    """A float8 matrix unit cuts 32 products at a time to the last place of the largest of them and the sum."""
    for start in range(0, a.shape[-1], 32):
        terms = a[..., :, None, start : start + 32] * b.swapaxes(-1, -2)[..., None, :, start : start + 32]
        last_place = ulp(np.maximum(np.abs(terms).max(axis=-1), np.abs(total)), FP22)
        total = round_to(total + np.trunc(terms / last_place[..., None]).sum(axis=-1) * last_place, FP22, truncate=True)
    return total

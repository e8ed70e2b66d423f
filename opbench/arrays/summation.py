"""Strictly in-order sums, rounded to a format at every step."""

from itertools import pairwise

import numpy as np

from opbench.arrays.formats import FLOAT16, Array, Format, round_to

# From this many independent sums on, one vector add a step beats NumPy's accumulate.
_WIDE = 256


def prefix_sums(terms: Array, axis: int, fmt: Format, carry: Array | None = None, saturate: bool = False) -> Array:
    """Every prefix along `axis`, in a new carrier like `terms`. `carry` seeds the first add."""
    sums = np.array(terms)
    steps = np.moveaxis(sums, axis, 0)
    if carry is not None:
        steps[0] += carry
    if fmt.itemsize < sums.itemsize:
        _accumulate_narrow(steps[:, None], fmt, saturate)
    elif steps.ndim > 1 and steps.shape[-1] >= _WIDE and steps.strides[-1] == steps.itemsize:
        for previous, current in pairwise(steps):
            current += previous
    else:
        np.add.accumulate(sums, axis=axis, out=sums)
    return sums


def _accumulate_narrow(steps: Array, fmt: Format, saturate: bool) -> None:
    if fmt == FLOAT16 and not saturate and np.array_equal(steps, halves := steps.astype(np.float16)):
        steps[...] = np.add.accumulate(halves, axis=0)
        return
    steps[0] = round_to(steps[0], fmt, saturate=saturate)
    for previous, current in pairwise(steps):
        current[...] = round_to(previous + current, fmt, saturate=saturate)


def sum_rows(terms: Array, fmt: Format, carry: Array, saturate: bool = False) -> Array:
    """((carry + row 0) + row 1) + ... of a two-dimensional carrier."""
    # add.reduce goes row by row only when the columns are the inner loop.
    if fmt.itemsize < terms.itemsize or terms.shape[1] < 2:
        return prefix_sums(terms, 0, fmt, carry, saturate)[-1].copy()
    stacked = np.empty((len(terms) + 1, terms.shape[1]), terms.dtype)
    stacked[0], stacked[1:] = carry, terms
    return np.add.reduce(stacked, axis=0)

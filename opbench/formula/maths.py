"""What formulas need beyond NumPy: erf, and marks that say where a sound kernel may round.

Formulas run on plain arrays, on error-tracking arrays and on arrays that round every step. The last two
take part here by having a method of the same name with a leading underscore.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opbench.arrays.formats import Array, Format, round_to
from opbench.arrays.lookup import table_arguments, table_index

_SHORTEST_PAIRED = 256
_ERF_STEPS = 256
_ERF_END = 6  # erf is 1 in float64 from here on


def erf(x: Any) -> Any:
    """The error function, for use in formulas. NumPy has none."""
    if hasattr(x, "_erf"):
        return x._erf()
    size = np.minimum(np.abs(np.asarray(x, np.float64)), _ERF_END)
    index = np.rint(np.nan_to_num(size) * _ERF_STEPS).astype(np.intp)
    offset = size - index / _ERF_STEPS
    *lower, highest = _erf_series()
    total = highest[index]
    for coefficient in reversed(lower):
        total = total * offset + coefficient[index]
    return np.copysign(total, x)


@cache
def _erf_series() -> list[Array]:
    """Taylor coefficients of erf at each node; its derivatives are Hermite polynomials times a Gaussian."""
    nodes = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    gaussian = 2 / math.sqrt(math.pi) * np.exp(-nodes * nodes)
    series = [np.array([math.erf(node) for node in nodes])]
    previous, hermite = np.zeros_like(nodes), np.ones_like(nodes)
    for order in range(1, 7):
        series.append((-1) ** (order - 1) * hermite * gaussian / math.factorial(order))
        previous, hermite = hermite, 2 * nodes * hermite - 2 * (order - 1) * previous
    return series


def running_totals(x: Any) -> Any:
    """np.cumsum along the last axis. In float64 the order hardly matters, and scanning pairs is twice as fast."""
    if type(x) is not np.ndarray or x.shape[-1] < _SHORTEST_PAIRED:
        return np.cumsum(x, axis=-1)
    totals = np.empty(x.shape)
    totals[..., 1::2] = pairs = running_totals(x[..., 0:-1:2] + x[..., 1::2])
    totals[..., 0] = x[..., 0]
    np.add(pairs[..., : (x.shape[-1] - 1) // 2], x[..., 2::2], out=totals[..., 2::2])
    return totals


def stored(value: Any, like: Any = None) -> Any:
    """Mark a value that a sound kernel may round to the case's dtype. A plain number needs a tensor `like`."""
    host = value if like is None else like
    return host._stored(value, False) if hasattr(host, "_stored") else value


def saved(value: Any, like: Any = None) -> Any:
    """As `stored`, but only under `precision.statistics: storage`."""
    host = value if like is None else like
    return host._stored(value, True) if hasattr(host, "_stored") else value


def rounding_residue(value: Any, of: Any) -> Any:
    """Mark a value that would be zero had `of` not been rounded for storage. A sound kernel may omit it."""
    return value._rounding_residue(of) if hasattr(value, "_rounding_residue") else value


def row_variance(centred: Any) -> Any:
    """The mean square of rows that have had their mean subtracted. A kernel may shift by the first element."""
    if hasattr(centred, "_row_variance"):
        return centred._row_variance()
    return (centred * centred).mean(axis=-1, keepdims=True)


def sum_of_weights(weights: Any, axis: int) -> Any:
    """The sum of exponentials, which an online kernel rescales whenever it meets a new maximum."""
    if hasattr(weights, "_sum_of_weights"):
        return weights._sum_of_weights(axis)
    return weights.sum(axis=axis, keepdims=True)


def narrowed(value: Any, fmt: Format) -> Any:
    """Really round to `fmt`. Only faults do this."""
    return value._narrowed(fmt) if hasattr(value, "_narrowed") else round_to(value, fmt)


def pointwise(function: Callable[[Any], Any], tensor: Any) -> Any:
    """`function(tensor)` for an elementwise function of an input tensor, from a table where that is faster."""
    if hasattr(tensor, "_pointwise"):
        return tensor._pointwise(function)
    index = table_index(tensor) if type(tensor) is np.ndarray else None
    return function(tensor) if index is None else _table(function).take(index, mode="clip")


@cache
def _table(function: Callable[[Any], Any]) -> Array:
    return np.concatenate([function(part.astype(np.float64)) for part in np.split(table_arguments(), 32)])

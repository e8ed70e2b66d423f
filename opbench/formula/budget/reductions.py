"""Bounds for sums, means, scans and matrix products."""

from functools import lru_cache
from typing import Any

import numpy as np

from opbench.arrays.formats import Array, Format
from opbench.arrays.summation import prefix_sums
from opbench.formula.budget.sums import (
    LONG,
    MEASURED_SCALES,
    Additions,
    accumulator_terms,
    handover,
    roundings,
    summed_bounds,
)
from opbench.formula.budget.tracked import Bound, Tracked, plus, rule, underflow, unsupported
from opbench.formula.maths import running_totals


def _on_one_axis(a: Tracked, axis: Any) -> tuple[Tracked, int, list[int]]:
    """`a` with the reduced axes made one, that axis, and the axes as they were."""
    axes = sorted(np.arange(a.ndim)[np.atleast_1d(axis)].tolist() if axis is not None else range(a.ndim))
    if a.dtype != np.float64:
        a = a.astype(np.float64)
    if len(axes) == 1:
        return a, axes[0], axes
    kept = [each for each in range(a.ndim) if each not in axes]
    return a.transpose([*kept, *axes]).reshape(*(a.shape[each] for each in kept), -1), len(kept), axes


def _sum(a: Tracked, axis: int) -> tuple[Array, Bound, Array]:
    """The value, the terms' bounds added, and the bound of the additions themselves."""
    magnitudes = a.magnitude.sum(axis)
    additions = Additions(a.model, a.shape[axis])
    if a.shape[axis] > LONG or a.model.measured:
        additions.add(np.moveaxis(a.value, axis, 0))
    return a.value.sum(axis), summed_bounds(a, axis, magnitudes), additions.bound(magnitudes)


def _shaped(host: Tracked, value: Array, error: Bound, axes: list[int], keepdims: bool) -> Tracked:
    if keepdims:
        value, error = np.expand_dims(value, axes), np.expand_dims(error, axes)
    return Tracked(value, host.model, handover(host.model), error)


@rule("sum")
def total(host: Tracked, a: Tracked, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    terms, along, axes = _on_one_axis(a, axis)
    value, carried, added = _sum(terms, along)
    return _shaped(host, value, plus(carried, added), axes, keepdims)


@rule("mean")
def mean(host: Tracked, a: Tracked, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    terms, along, axes = _on_one_axis(a, axis)
    count = terms.shape[along]
    value, carried, added = _sum(terms, along)
    if handover(host.model):
        # Welford's increments are each rounded twice in the compute dtype before they are accumulated.
        added = added + 2 * host.model.unit * (terms.magnitude.sum(along) + np.abs(value))
    if host.model.measured:
        added = np.maximum(added, 2 * count * _running_mean_error(terms.value, along, host.model.precision.accumulate))
    return _shaped(host, value, plus(carried, added), axes, keepdims) / count


def _running_mean_error(terms: Array, axis: int, fmt: Format) -> Array:
    """The most that Welford's update loses at any step by adding the running mean's increments in order.

    The error on the way counts, not just the last one: every step's mean enters Welford's variance.
    """
    steps = np.moveaxis(terms, axis, -1)
    means = np.cumsum(steps, axis=-1) / np.arange(1, steps.shape[-1] + 1)
    increments = accumulator_terms(np.diff(means, prepend=0.0), fmt)
    lost = np.abs(prefix_sums(increments, -1, fmt) - means).max(axis=-1)
    return np.where(np.isfinite(lost), lost, 0.0)


@rule("row_variance")
def row_variance(host: Tracked, centred: Tracked) -> Tracked:
    result = mean(host, centred * centred, -1, keepdims=True)
    if not host.model.measured:
        return result
    # One pass over data shifted by its first element adds larger terms, and is stable unless that is an outlier.
    shifted = Tracked(centred.value - centred.value[..., :1], host.model, host.model.unit)
    one_pass = (shifted * shifted).mean(-1, keepdims=True) - shifted.mean(-1, keepdims=True) ** 2
    is_stable = centred.value[..., :1] ** 2 <= 25 * result.value
    return Tracked(
        result.value, host.model, absolute=np.maximum(result.error, np.where(is_stable, one_pass.error, 0.0))
    )


@rule("sum_of_weights")
def sum_of_weights(host: Tracked, weights: Tracked, axis: int) -> Tracked:
    result = total(host, weights, axis, keepdims=True)
    if not host.model.measured:
        return result
    # On a ramp every element is a new maximum, and every rescaling of the sum so far errs the same way.
    is_record = weights.value >= np.maximum.accumulate(weights.value, axis)
    is_record &= np.diff(weights.value, axis=axis, prepend=0.0) > 0
    rescaled = np.cumsum(weights.value, axis).sum(axis, keepdims=True, where=is_record)
    return Tracked(result.value, host.model, result.relative, plus(result.absolute, 3 * host.model.unit * rescaled))


@rule("var")
def variance(host: Tracked, a: Tracked, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tracked:
    deviations = a - mean(host, a, axis, keepdims=True)
    biased = mean(host, deviations * deviations, axis, keepdims=keepdims)
    count = np.float64(a.size // biased.size)
    return biased * (count / (count - ddof)) if ddof else biased


@rule("std")
def deviation(host: Tracked, a: Tracked, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return np.sqrt(variance(host, a, axis, ddof=ddof, keepdims=keepdims))


@lru_cache(maxsize=2)
def _scan_roundings(count: int, unit: float) -> Array:
    return roundings(np.arange(1.0, count + 1)) * unit


@rule("cumsum")
def cumsum(host: Tracked, a: Tracked, axis: int | None = None) -> Tracked:
    terms, axis, _ = _on_one_axis(a, axis)
    fmt, count = host.model.precision.accumulate, terms.shape[axis]
    prefixes, bound = (running_totals(np.moveaxis(each, axis, -1)) for each in (terms.value, terms.magnitude))
    factor = _scan_roundings(count, fmt.unit_roundoff)
    if count > LONG:
        reach = 4 * _largest_so_far(np.abs(prefixes))[..., LONG:]
        late = bound[..., LONG:]
        late[...] = np.maximum(factor[LONG:] * np.fmin(late, reach, out=reach), 4 * fmt.unit_roundoff * late)
    bound[..., :LONG] *= factor[:LONG]
    if host.model.measured:
        np.maximum(bound, 2 * _scan_error(np.moveaxis(terms.value, axis, -1), fmt), out=bound)
    bound += count * underflow(fmt)
    carried = 0.0 if terms.is_exact else np.cumsum(terms.full_error, axis)
    value, added = np.moveaxis(prefixes, -1, axis), np.moveaxis(bound, -1, axis)
    return Tracked(value, host.model, handover(host.model), plus(carried, added))


def _largest_so_far(sizes: Array, stride: int = 64) -> Array:
    """A running maximum along the last axis that looks ahead to the next multiple of `stride`, for speed."""
    peaks = np.fmax.reduceat(sizes, np.arange(0, sizes.shape[-1], stride), axis=-1)
    return np.repeat(np.fmax.accumulate(peaks, axis=-1), stride, axis=-1)[..., : sizes.shape[-1]]


def _scan_error(steps: Array, fmt: Format) -> Array:
    """The largest error so far of really scanning in order."""
    lost = np.zeros(steps.shape)
    for scale in MEASURED_SCALES:
        terms = accumulator_terms(steps * scale, fmt)
        error = np.abs(prefix_sums(terms, -1, fmt) - np.cumsum(terms, axis=-1, dtype=np.float64)) / scale
        np.maximum(lost, error, out=lost, where=np.isfinite(error))
    return np.maximum.accumulate(lost, axis=-1)


@rule("matmul")
def matmul(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    fmt, count = host.model.precision.accumulate, a.shape[-1]
    value = np.matmul(a.value, b.value, dtype=np.float64)
    magnitudes = a.magnitude @ b.magnitude
    reach = np.minimum(magnitudes, np.abs(value) + 8 * np.sqrt(a.magnitude**2 @ b.magnitude**2))
    added = fmt.unit_roundoff * np.maximum(roundings(count) * reach, count * np.abs(value) / 2)
    carried = plus(
        0.0 if b.is_exact else (a.magnitude + a.error) @ b.full_error,
        0.0 if a.is_exact else a.full_error @ b.magnitude,
    )
    products = host.model.unit * magnitudes + count * host.model.tiny
    return host.step(value, handover(host.model), carried, added, products)


@rule("dot")
def dot(host: Tracked, a: Any, b: Any) -> Tracked:
    left, right = host.lift(a), host.lift(b)
    if left.ndim == 0 or not 1 <= right.ndim <= 2:
        unsupported("np.dot beyond matrices (np.matmul can replace it)")
    return matmul(host, left, right)

"""What the additions of a long sum can lose, whatever their order. Terms run along the first axis."""

import math
from typing import Any

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import FLOAT32, Array, Format, round_to
from opbench.arrays.summation import prefix_sums, sum_rows
from opbench.formula.budget.bounded import Model, underflow

# Past this length, a bound in the terms' magnitudes is too loose for data that cancels.
LONG = 4096
_LANES = 64
_CHECKPOINTS = 32
# A kernel may factor a constant out of a sum, which changes how every add rounds.
_SCALES = (1.0, 1.1892071, 1.4142135, 1.6817928)
# A factor just under 1 puts terms of few bits just under a coarse grid, and every add then errs the same way.
# These are its distances from 1, in units of what one add can lose of an average term.
_NEAR_ONE = (0.003, 0.04, 0.2, 0.5)
# Terms that are tried at a time, so that a long row takes no more memory than a short one.
_CHUNK = 1 << 16


def roundings(count: Any) -> Any:
    """How many roundings of a sum add up: all of them if few, else as a random walk."""
    return np.minimum(np.maximum(count - 1, 0), 2 * np.sqrt(count))


def _accumulator_terms(values: Array, fmt: Format) -> Array:
    return (values if fmt == FLOAT32 else round_to(values, fmt)).astype(np.float32)


def _finite(errors: Array) -> Array:
    """An accumulator that overflows is a loss to report, not to allow for."""
    return np.where(np.isfinite(errors), errors, 0.0)


def _largest_partial_sums(terms: Array) -> Array:
    """Twice the largest prefix, and the largest of each of 64 interleaved lanes, sampled at even checkpoints."""
    segment, rest = _LANES * math.ceil(len(terms) / _LANES / _CHECKPOINTS), terms.shape[1:]
    whole = len(terms) - len(terms) % segment
    tail = np.zeros((segment, *rest))
    tail[: len(terms) - whole] = terms[whole:]
    parts = [each.reshape(-1, segment // _LANES, _LANES, *rest).sum(axis=1) for each in (terms[:whole], tail)]
    lanes = np.cumsum(np.concatenate(parts), axis=0)
    return np.asarray(2 * np.abs(lanes.sum(axis=1)).max(axis=0) + np.abs(lanes).max(axis=0).sum(axis=0))


def _measured(terms: Array, fmt: Format, scales: Array) -> Array:
    """The most that real sums lose, in order and over even and odd lanes. `scales` is [trials, ...]."""
    in_order: Any = 0.0
    lanes: Any = 0.0
    exact: Any = 0.0
    for span in blocks.spans(len(terms), 2 * max(_CHUNK // scales.size, 8)):
        scaled = _accumulator_terms(np.ascontiguousarray(terms[span, None]) * scales, fmt).reshape(-1, scales.size)
        pairs = (np.pad(scaled, ((0, 1), (0, 0))) if len(scaled) % 2 else scaled).reshape(-1, 2 * scales.size)
        in_order, lanes = sum_rows(scaled, fmt, in_order), sum_rows(pairs, fmt, lanes)
        exact = exact + pairs.sum(axis=0, dtype=np.float64)
    lanes, exact = lanes.reshape(2, *scales.shape), exact.reshape(2, *scales.shape)
    lost = np.abs(in_order.reshape(scales.shape) - exact.sum(axis=0)), np.abs(lanes - exact).sum(axis=0)
    return np.asarray(_finite(np.stack(lost) / scales).max(axis=(0, 1)))


def additions(model: Model, terms: Array, magnitudes: Array, is_scaled: bool) -> Array:
    """`magnitudes` is the sum of the terms' magnitudes. A sum `is_scaled` if a kernel has a factor to fold into it."""
    fmt, count = model.precision.accumulate, len(terms)
    unit, reached = fmt.unit_roundoff, magnitudes
    if count > LONG:
        reached = np.fmin(magnitudes, _largest_partial_sums(terms))
    bound = unit * np.maximum(roundings(count) * reached, 8 * magnitudes * (count > LONG))
    # On constant, ramped or periodic terms the errors share a sign and outgrow the model.
    if model.measures and count > 1 and FLOAT32.holds(fmt):
        one_add = unit * count * np.abs(terms.sum(axis=0)) / magnitudes
        near_one = [1 - np.fmin(each * one_add, 0.25) for each in _NEAR_ONE if is_scaled]
        scales = np.stack([*(np.full(magnitudes.shape, each) for each in _SCALES), *near_one])
        bound = np.maximum(bound, 3 * _measured(terms, fmt, scales))
    elif model.measures:
        bound = np.maximum(bound, unit * count * reached / 2)
    return np.asarray(bound + count * underflow(fmt))


def running_mean_error(terms: Array, fmt: Format) -> Array:
    """The most that Welford's update loses at any step by adding the running mean's increments in order.

    The error on the way counts, not just the last one: every step's mean enters Welford's variance.
    """
    total, mean, most = np.zeros((3, *terms.shape[1:]))
    kept = mean.astype(np.float32)
    for span in blocks.spans(len(terms), max(_CHUNK // total.size, 8)):
        totals = total + np.cumsum(terms[span], axis=0)
        means = (totals.T / np.arange(span.start + 1, span.stop + 1)).T
        held = prefix_sums(_accumulator_terms(np.diff(means, axis=0, prepend=mean[None]), fmt), 0, fmt, kept)
        total, mean, kept, most = totals[-1], means[-1], held[-1], np.maximum(most, np.abs(held - means).max(axis=0))
    return _finite(most)


def scan_error(terms: Array, fmt: Format) -> Array:
    """The largest error so far of really scanning in order along the last axis."""
    lost = np.zeros(terms.shape)
    for scale in _SCALES:
        kept, total = np.zeros(terms.shape[:-1], np.float32), np.zeros((*terms.shape[:-1], 1))
        for span in blocks.spans(terms.shape[-1], _CHUNK):
            scaled = _accumulator_terms(terms[..., span] * scale, fmt)
            held, totals = prefix_sums(scaled, -1, fmt, kept), total + np.cumsum(scaled, axis=-1, dtype=np.float64)
            np.maximum(lost[..., span], _finite(np.abs(held - totals)) / scale, out=lost[..., span])
            kept, total = held[..., -1], totals[..., -1:]
    return np.maximum.accumulate(lost, axis=-1, out=lost)

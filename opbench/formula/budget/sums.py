"""What the additions of a long sum can lose, whatever their order."""

import math
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT32, FLOAT64, Array, Format, round_to
from opbench.arrays.summation import sum_rows
from opbench.formula.budget.tracked import Bound, ErrorModel, Tracked, is_zero, plus, underflow

# Past this length, a bound in the terms' magnitudes is too loose for data that cancels.
LONG = 4096
_LANES = 64
_CHECKPOINTS = 32
# A kernel may factor a constant out of a sum, which changes how every add rounds.
MEASURED_SCALES = (1.0, 1.1892071, 1.4142135, 1.6817928)


def roundings(count: Any) -> Any:
    """How many roundings of a sum add up: all of them if few, else as a random walk."""
    return np.minimum(count - 1, 2 * np.sqrt(count))


def accumulator_terms(values: Array, fmt: Format) -> Array:
    return (values if fmt == FLOAT32 else round_to(values, fmt)).astype(np.float32)


class _PrefixWalk:
    """The largest prefix of a sum, and of each of 64 interleaved lanes, sampled at even checkpoints."""

    def __init__(self, count: int) -> None:
        self._segment = _LANES * math.ceil(count / _LANES / _CHECKPOINTS)
        self._seen = 0
        self._lanes: Any = None
        self._lane_peaks: Any = 0.0
        self._peak: Any = 0.0

    def add(self, terms: Array) -> None:
        rest = terms.shape[1:]
        if self._lanes is None:
            self._lanes = np.zeros((_LANES, *rest))
        while len(terms):
            lane, offset = self._seen % _LANES, self._seen % self._segment
            if offset == 0 and len(terms) >= self._segment:
                taken = len(terms) - len(terms) % self._segment
                segments = terms[:taken].reshape(-1, self._segment // _LANES, _LANES, *rest).sum(axis=1)
                for segment in segments:
                    segment += self._lanes
                    self._lanes = segment
                self._sample(segments)
            elif lane == 0 and len(terms) >= _LANES:
                taken = min(len(terms) - len(terms) % _LANES, self._segment - offset)
                self._lanes = self._lanes + terms[:taken].reshape(-1, _LANES, *rest).sum(axis=0)
            else:
                taken = min(len(terms), _LANES - lane)
                self._lanes[lane : lane + taken] += terms[:taken]
            self._seen += taken
            terms = terms[taken:]
            if self._seen % self._segment == 0:
                self._sample(self._lanes[None])

    def _sample(self, states: Array) -> None:
        self._lane_peaks = np.maximum(self._lane_peaks, np.abs(states).max(axis=0))
        self._peak = np.maximum(self._peak, np.abs(states.sum(axis=1)).max(axis=0))

    def reach(self) -> Array:
        self._sample(self._lanes[None])
        return 2 * self._peak + self._lane_peaks.sum(axis=0)


class _Trials:
    """Real sums in the accumulator's dtype, in order and over even and odd lanes, beside the exact ones."""

    def __init__(self, fmt: Format) -> None:
        self._format = fmt
        self._seen = 0
        self._in_order: Any = 0.0
        self._lanes: Any = 0.0
        self._exact_lanes: Any = 0.0

    def add(self, terms: Array) -> None:
        columns = np.ascontiguousarray(terms.reshape(len(terms), -1))
        before = self._seen % 2
        self._seen += len(terms)
        padded = np.zeros((before + len(terms) + self._seen % 2, len(MEASURED_SCALES), columns.shape[1]), np.float32)
        for place, scale in enumerate(MEASURED_SCALES):
            padded[before : before + len(terms), place] = accumulator_terms(columns * scale, self._format)
        pairs = padded.reshape(len(padded) // 2, -1)
        self._in_order = sum_rows(padded.reshape(len(padded), -1), self._format, self._in_order)
        self._lanes = sum_rows(pairs, self._format, self._lanes)
        self._exact_lanes = sum_rows(pairs.astype(np.float64), FLOAT64, self._exact_lanes)

    def error(self) -> Array:
        lanes, exact = self._lanes.reshape(2, -1), self._exact_lanes.reshape(2, -1)
        lost = np.stack([np.abs(self._in_order - exact.sum(axis=0)), np.abs(lanes - exact).sum(axis=0)])
        lost = lost.reshape(2, len(MEASURED_SCALES), -1) / np.array(MEASURED_SCALES)[:, None]
        # An accumulator that overflows is a loss to report, not to allow for.
        return np.where(np.isfinite(lost), lost, 0.0).max(axis=(0, 1))


class Additions:
    """The rounding error of adding `count` terms, which arrive in blocks along their first axis."""

    def __init__(self, model: ErrorModel, count: int) -> None:
        self._format = model.precision.accumulate
        self._count = count
        self._walk = _PrefixWalk(count) if count > LONG else None
        self._trials = _Trials(self._format) if model.measured else None

    def add(self, terms: Array) -> None:
        if self._walk is not None:
            self._walk.add(terms)
        if self._trials is not None:
            self._trials.add(terms)

    def bound(self, magnitudes: Array) -> Array:
        """`magnitudes` is the sum of the terms' magnitudes."""
        unit = self._format.unit_roundoff
        if self._walk is None:
            bound = roundings(self._count) * unit * magnitudes
        else:
            bound = unit * np.maximum(roundings(self._count) * np.fmin(magnitudes, self._walk.reach()), 8 * magnitudes)
        # On constant, ramped or periodic terms the errors share a sign and outgrow the model.
        if self._trials is not None:
            bound = np.maximum(bound, 3 * self._trials.error().reshape(np.shape(bound)))
        return bound + self._count * underflow(self._format)


def summed_bounds(terms: Tracked, axis: int, magnitudes: Array) -> Bound:
    """The terms' own bounds added along `axis`, given their magnitudes added likewise."""

    def along(bound: Bound) -> tuple[Array, bool]:
        array = np.asarray(bound).reshape((1,) * (terms.ndim - np.ndim(bound)) + np.shape(bound))
        return array, array.shape[axis] == 1

    if terms.is_exact:
        return 0.0
    (relative, relative_is_even), (absolute, absolute_is_even) = along(terms.relative), along(terms.absolute)
    if relative_is_even:
        total = absolute.sum(axis) * (terms.shape[axis] if absolute_is_even else 1)
        if not is_zero(terms.relative):
            total = total + relative.sum(axis) * magnitudes
        if np.isfinite(total).all():
            return total
    return terms.full_error.sum(axis)


def handover(model: ErrorModel) -> float:
    """The relative error of moving a value between the compute and accumulate dtypes."""
    compute, accumulate = model.precision.compute, model.precision.accumulate
    return 0.0 if compute == accumulate else max(compute.unit_roundoff, accumulate.unit_roundoff)


class RunningSum:
    """The sum over all rows of tracked terms that arrive in blocks of [rows, columns]."""

    def __init__(self, model: ErrorModel, count: int) -> None:
        self._model = model
        self._additions = Additions(model, count)
        self._value: Any = 0.0
        self._magnitudes: Any = 0.0
        self._bounds: Bound = 0.0

    def add(self, terms: Tracked) -> None:
        magnitudes = terms.magnitude.sum(axis=0)
        self._value = sum_rows(terms.value, FLOAT64, self._value)
        self._magnitudes = self._magnitudes + magnitudes
        self._bounds = plus(self._bounds, summed_bounds(terms, 0, magnitudes))
        self._additions.add(terms.value)

    def total(self) -> Tracked:
        absolute = plus(self._bounds, self._additions.bound(self._magnitudes))
        return Tracked(self._value, self._model, handover(self._model), absolute)

"""Finding the few elements of a block that can fail its tolerance or hold one of its largest errors.

A probe of evenly spaced elements gives a floor under each largest figure. An element whose error is too small to reach
any of those floors changes no result, so the costly figures are worked out only for the rest.
"""

from typing import Any, NamedTuple

import numpy as np

from opbench.arrays.formats import Array, binade, ulp
from opbench.arrays.formats.rounding import EXPONENT_FIELD
from opbench.judge.rules import Auto, Fixed
from opbench.judge.sample import Sample

# Below this size, screening costs more than it saves.
SMALLEST_BLOCK = 1 << 14
# Primes, so that neither keeps to a few columns. The second spaces the elements that are kept whatever their errors.
_PROBE_STEP, _KEPT_STEP = 127, 1021
_MOST_KEPT = 0.4
_FEW = 0.05
# Keeps the elements that tie with a floor.
_JUST_UNDER = 1 - 1e-9


class _Floors(NamedTuple):
    """An error matters if it is over any of these."""

    # Shares of the power of two at or below the expected value. For `spacing`, that is at least `smallest_normal`.
    relative: float
    spacing: float
    smallest_normal: float = 0.0
    # A share of the bound. None where `spacing` is low enough to stand for it.
    bound: float | None = None
    absolute: float = np.inf

    def reached(self, error: Array, expected: Array, bound: Any) -> Array:
        floor = (expected.view(np.int64) & EXPONENT_FIELD[8]).view(np.float64)
        if self.smallest_normal and self.spacing < self.relative:
            # Scaled so that one product serves both.
            coarse = np.maximum(floor, self.smallest_normal)
            coarse *= self.spacing / self.relative
            np.minimum(floor, coarse, out=floor)
            floor *= self.relative
        else:
            floor *= min(self.relative, self.spacing)
        keep: Array = error > floor
        if self.bound is not None:
            keep |= error > np.multiply(bound, self.bound, out=floor, dtype=np.float64)
        if self.absolute < np.inf:
            keep |= error > self.absolute
        return keep

    def with_line(self, slope: float, intercept: float) -> "_Floors":
        """These floors, and `slope * power + intercept`. An error under the others tells how large the power is."""
        steepest = self.relative if self.smallest_normal else min(self.relative, self.spacing)
        if slope > steepest:
            return self
        return self._replace(absolute=intercept / (1 - _JUST_UNDER * slope / steepest) if slope else intercept)


def notable_places(sample: Sample, rule: Auto | Fixed) -> Array | None:
    """Flat places in order, or None if the whole block has to be looked at."""
    size = sample.actual.size
    if size < SMALLEST_BLOCK or sample.special is not None:
        return None
    if isinstance(rule, Auto) and not np.max(sample.bound) < np.inf:
        return None
    if not sample.max_abs:
        return np.arange(0, size, _KEPT_STEP)
    if sample.format.is_integer:
        keep = sample.difference > 0
    elif floors := _probe(sample, rule):
        keep = floors.reached(sample.difference, sample.expected, sample.bound)
    else:
        return None
    keep = keep.reshape(-1)
    keep[::_KEPT_STEP] = True
    return np.flatnonzero(keep)


def _under_auto(probe: Sample, rule: Auto, floors: _Floors, half_step: float) -> list[_Floors]:
    error, bound, cast, budgets = probe.difference, probe.bound, rule.cast_error(probe), rule.budgets(probe.format)
    # The rule allows no more than this for rounding, so no figure here is above the true one.
    rounding = cast * binade(probe.magnitude + bound, probe.format)
    if (used := _floor(error / (rounding + np.float64(budgets) * bound))) > 1:
        return []
    used = min(used, _JUST_UNDER)
    return [
        floors._replace(spacing=min(half_step, used * cast)),
        floors._replace(bound=min(used * budgets, _floor((error - rounding) / bound))),
        floors._replace(spacing=half_step, bound=used * budgets),
    ]


def _under_fixed(probe: Sample, rule: Fixed, floors: _Floors, half_step: float) -> list[_Floors]:
    allowed = rule.allowed(probe)
    if (used := _floor(probe.difference / allowed)) > 1:
        return []
    used = min(used, _JUST_UNDER)
    beyond = min(used, _floor((probe.difference - ulp(probe.magnitude, probe.format, 0.5)) / allowed))
    return [
        floors._replace(spacing=half_step).with_line(used * rule.rtol, used * rule.atol),
        floors.with_line(beyond * rule.rtol, beyond * rule.atol),
        floors._replace(relative=min(floors.relative, beyond * rule.rtol)),
    ]


def _probe(sample: Sample, rule: Auto | Fixed) -> _Floors | None:
    """None if the block fails, or if the floors would keep too much."""
    fmt, probed = sample.format, np.arange(0, sample.actual.size, _PROBE_STEP)
    probe = sample.at(probed)
    error, expected, bound, sizes = probe.difference, probe.expected, probe.bound, probe.magnitude
    floors = _Floors(_floor(error / np.where(sizes > 0, sizes, np.inf)), _floor(error / binade(sizes, fmt)))
    if np.count_nonzero(sizes < fmt.smallest_normal) > _FEW * probed.size:
        floors = floors._replace(smallest_normal=fmt.smallest_normal)
    # The allowance halves its rounding under a power of two, but only an error of at least this gets there.
    half_step = min(floors.spacing, _JUST_UNDER * fmt.unit_roundoff)
    # Any of these keeps every element that matters. Which keeps the fewest depends on what most of the allowance is.
    if isinstance(rule, Auto):
        choices = _under_auto(probe, rule, floors, half_step)
    else:
        choices = _under_fixed(probe, rule, floors, half_step)
    best, fewest = None, _MOST_KEPT * probed.size
    for choice in choices:
        if (kept := int(np.count_nonzero(choice.reached(error, expected, bound)))) < fewest:
            best, fewest = choice, kept
        if kept <= _FEW * probed.size:
            break
    return best


def _floor(figures: Array) -> float:
    return float(np.fmax.reduce(figures, initial=0.0)) * _JUST_UNDER

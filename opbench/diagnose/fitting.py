"""Recovering, from a row's outputs, the sums that the kernel must have had."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opbench.arrays.formats import FLOAT16, Array
from opbench.diagnose.excerpt import Excerpt
from opbench.diagnose.intercept import Trace, traced
from opbench.diagnose.matching import NEARLY_ALL, scaled_bound

_STEPS = 12
_HALVINGS = 8


@dataclass(frozen=True)
class Fit:
    """Matrices are [lines, sums], in the order in which the formula takes its sums."""

    trace: Trace
    # What was added to each exact sum, and the standard error of that.
    shifts: Array
    precision: Array
    # The lines whose outputs are finite. The others say nothing about their sums.
    usable: Array
    # Whether those lines are right once their sums are shifted.
    holds: bool

    @property
    def exact(self) -> Array:
        return np.stack([terms.sum(axis=-1) for terms in self.trace.summed], axis=1)

    @property
    def sums(self) -> Array:
        return self.exact + self.shifts

    @property
    def is_off(self) -> Array:
        return self.usable[:, None] & (np.abs(self.shifts) > 5 * self.precision)


def fit_sums(excerpt: Excerpt, free: Sequence[int]) -> Fit:
    """Shift the `free` sums of each line by Gauss-Newton steps until the formula comes closest to the outputs."""
    trace = traced(excerpt)
    sizes = np.stack([np.abs(terms).sum(axis=-1) for terms in trace.summed], axis=1)
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1e-6)
    usable = np.asarray((np.isfinite(excerpt.actual) & np.isfinite(excerpt.expected)).all(axis=1))
    weights = np.where(usable[:, None], np.nan_to_num(1 / (excerpt.actual_cast + excerpt.bound)), 0)

    def run(shifts: Array) -> tuple[Trace, Array]:
        result = traced(excerpt, lambda position, terms: terms.sum(axis=-1) + shifts[:, position])
        return result, np.where(weights > 0, (excerpt.actual - result.values) * weights, 0)

    shifts = np.zeros(sizes.shape)
    trace, left = run(shifts)
    nudges = np.eye(sizes.shape[1])[list(free)] * 1e-7
    for _ in range(_STEPS):
        slopes = np.nan_to_num(np.stack([(left - run(shifts + sizes * each)[1]) * 1e7 for each in nudges], axis=1))
        normal = np.einsum("lin,ljn->lij", slopes, slopes)
        # Sums whose effects coincide share the shift.
        normal += np.eye(len(free)) * (1e-10 * np.trace(normal, axis1=1, axis2=2)[:, None, None] + 1e-30)
        covariance = np.linalg.inv(normal)
        step = np.zeros(sizes.shape)
        step[:, free] = np.einsum("lij,lj->li", covariance, np.einsum("lin,ln->li", slopes, left)) * sizes[:, free]
        cost = np.square(left).sum(axis=1)
        for remaining in reversed(range(_HALVINGS + 1)):
            trace, left = run(shifts + step)
            worse = ~(np.square(left).sum(axis=1) <= cost * 1.001 + 1e-9)
            if not worse.any():
                break
            step[worse] *= 0.4 if remaining > 1 else 0
        shifts += step
        if (np.square(left).sum(axis=1) >= 0.98 * cost - 1e-3).all():
            break
    # With few outputs a line, their scatter says little, and the cast's own spread is the safer guess.
    width = left.shape[1]
    scatter = np.sqrt((np.square(left).sum(axis=1) + 0.3) / max(width - len(free), 1))
    precision = np.full(sizes.shape, np.inf)
    precision[:, free] = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2)) * scatter[:, None] * sizes[:, free]
    precision += 4 * excerpt.problem.precision.compute.unit_roundoff * sizes
    # The fit's own uncertainty, as it reaches each output.
    play = np.sqrt(np.abs((np.einsum("lij,ljn->lin", covariance, slopes) * slopes).sum(axis=1))) / weights
    bound = scaled_bound(excerpt, trace.values) + 2 * np.nan_to_num(play, posinf=0)
    matched = excerpt.within(trace.values, bound)
    # No finite shift reaches a sum that has overflowed.
    usable = usable & (matched.all(axis=1) | (sizes.max(axis=1) < FLOAT16.largest))
    matched, suspects = matched[usable], excerpt.suspects[usable]
    holds = not usable.any() or (matched.mean() >= NEARLY_ALL and matched[suspects].sum() >= 0.9 * suspects.sum())
    return Fit(trace, shifts, precision, usable, bool(holds))

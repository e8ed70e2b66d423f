"""Finding the few elements of a block that can fail `auto` or hold one of its largest errors.

A probe of evenly spaced elements gives a floor under each largest figure. An element whose error is too small to reach
any of those floors changes no result, so the costly figures are worked out only for the rest.
"""

import numpy as np

from opbench.arrays.formats import Array, binade
from opbench.arrays.formats.rounding import EXPONENT_FIELD
from opbench.judge.rules import Auto
from opbench.judge.sample import Sample

# Below this size, screening costs more than it saves.
SMALLEST_BLOCK = 1 << 14
# A prime, so that the probe does not keep to a few columns.
_PROBE_STEP = 127
_MOST_KEPT = 0.25
_FEW = 0.02
# Where this much of the allowance is used, the output's rounding alone is a floor that few errors reach.
_MOSTLY_ROUNDING = 0.9
# Keeps the elements that tie with a floor.
_JUST_UNDER = 1 - 1e-9


def notable_places(sample: Sample, rule: Auto) -> Array | None:
    """Flat places in order, the probe's among them, or None if the whole block has to be looked at."""
    size = sample.actual.size
    if size < SMALLEST_BLOCK or sample.special is not None or not np.max(sample.bound) < np.inf:
        return None
    if not sample.max_abs:
        return np.arange(0, size, _PROBE_STEP)
    keep = (_may_reach(sample, rule) if sample.format.is_float else sample.difference > 0).reshape(-1)
    keep[::_PROBE_STEP] = True
    return np.flatnonzero(keep) if np.count_nonzero(keep) <= _MOST_KEPT * size else None


def _may_reach(sample: Sample, rule: Auto) -> Array:
    fmt, probed = sample.format, np.arange(0, sample.actual.size, _PROBE_STEP)
    error, expected, bound = (sample.pick(each, probed) for each in (sample.difference, sample.expected, sample.bound))
    sizes, bound = np.abs(expected), bound * rule.budgets(fmt)
    cast = rule.cast_error(sample)
    # No less than what the rule takes off for rounding, so these figures are no more than the true ones.
    rounding = cast * binade(sizes + bound, fmt)
    used = min(_floor(error / (rounding + bound)), _JUST_UNDER)
    beyond = min(_floor((error - rounding) / bound), used) * rule.budgets(fmt)
    relative = _floor(error / np.where(sizes > 0, sizes, np.inf))
    # From here on, errors are in units of the power of two at or below the expected value.
    steps = _floor(error / binade(sizes, fmt))
    powers = (sample.expected.view(np.int64) & EXPONENT_FIELD[8]).view(np.float64)
    by_rounding = min(steps, used * cast) if used > _MOSTLY_ROUNDING else steps
    if relative > by_rounding and np.count_nonzero(sizes < fmt.smallest_normal) > _FEW * sizes.size:
        # Among subnormals the spacing stops shrinking, and only the relative error keeps to the value.
        floor = np.maximum(powers, fmt.smallest_normal)
        floor *= by_rounding
        np.minimum(floor, relative * powers, out=floor)
    else:
        floor = np.multiply(powers, min(relative, by_rounding), out=powers if used > _MOSTLY_ROUNDING else None)
    keep: Array = sample.difference > floor
    if used <= _MOSTLY_ROUNDING:
        powers *= used * cast
        powers += np.multiply(sample.bound, beyond, out=floor, dtype=np.float64)
        keep |= sample.difference > powers
    return keep


def _floor(figures: Array) -> float:
    return float(np.fmax.reduce(figures, initial=0.0)) * _JUST_UNDER

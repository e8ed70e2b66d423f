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
_PROBE_STEP = 61
_MOST_KEPT = 0.25
# Keeps the elements that tie with a floor.
_JUST_UNDER = 1 - 1e-9


def notable_places(sample: Sample, rule: Auto) -> Array | None:
    """Flat places in order, the probe's among them, or None if the whole block has to be looked at."""
    size = sample.actual.size
    if size < SMALLEST_BLOCK or sample.special is not None or not np.max(sample.bound) < np.inf:
        return None
    probed = np.arange(0, size, _PROBE_STEP)
    if not sample.max_abs:
        return probed
    keep = _may_reach(sample, rule, sample.at(probed)) if sample.format.is_float else sample.difference > 0
    keep = keep.reshape(-1)
    keep[::_PROBE_STEP] = True
    return np.flatnonzero(keep) if np.count_nonzero(keep) <= _MOST_KEPT * size else None


def _may_reach(sample: Sample, rule: Auto, probe: Sample) -> Array:
    fmt, error = sample.format, probe.difference
    allowed = rule.allowed(probe)
    relative = _floor(error / np.where(probe.magnitude > 0, probe.magnitude, np.inf))
    # Errors and limits from here on are in units of the power of two at or below the expected value.
    limit = _floor(error / binade(probe.magnitude, fmt))
    used = min(_floor(error / allowed), _JUST_UNDER)
    beyond = min(used, _floor(1 + (error - allowed) / rule.slack(probe, allowed)))
    # What is allowed is the output's rounding plus the bound. Either part gives a floor: take the larger one.
    rounding = used * fmt.unit_roundoff
    by_bound = beyond * np.sum(probe.bound) > rounding * probe.magnitude.sum()
    if not by_bound:
        limit = min(limit, rounding)
    powers = (sample.expected.view(np.int64) & EXPONENT_FIELD[8]).view(np.float64)
    if relative > 2 * limit and np.mean(probe.magnitude < fmt.smallest_normal) > 0.02:
        # Among subnormals the spacing stops shrinking, and only the relative error keeps to the value.
        floor = np.minimum(relative * powers, limit * np.maximum(powers, fmt.smallest_normal))
    else:
        floor = np.multiply(powers, min(limit, relative), out=powers)
    keep: Array = sample.difference > floor
    if by_bound:
        keep |= sample.difference > np.multiply(sample.bound, beyond, out=floor, dtype=np.float64)
    return keep


def _floor(figures: Array) -> float:
    return float(np.fmax.reduce(figures, initial=0.0)) * _JUST_UNDER

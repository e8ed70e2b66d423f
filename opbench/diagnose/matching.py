"""Whether some values reproduce an output: within their own budget, and clearly better than the right ones."""

import os
from pathlib import Path

import numpy as np

from opbench.arrays.formats import Array
from opbench.diagnose.excerpt import Excerpt
from opbench.formula.graph import Place
from opbench.judge.results import Cause

# A few elements may sit on an overflow threshold or a rounding tie, where kernels differ.
NEARLY_ALL = 0.995
_MISSES_PER_SUSPECT = 0.05
_PACKAGE = Path(__file__).parents[1]


def cause_at(place: Place | None, name: str, evidence: str) -> Cause:
    """With its line, in a file named from the working folder, or for a built-in operator from the package."""
    if place is None:
        return Cause(str(name), evidence)
    path = Path(os.path.abspath(place.file))
    base = _PACKAGE.parent if path.is_relative_to(_PACKAGE) else Path.cwd()
    return Cause(
        str(name), evidence, f"{path.relative_to(base) if path.is_relative_to(base) else place.file}:{place.line}"
    )


def misfit(excerpt: Excerpt, values: Array) -> float:
    """How much of the suspects' error remains beyond the final cast, from 0 to 1."""
    suspects = excerpt.suspects
    cast = excerpt.actual_cast[suspects]
    left, error = np.maximum(excerpt.distance(values)[suspects] - cast, 0), excerpt.error[suspects] - cast
    return float(np.fmin(left / error.clip(1e-300, 1e300), 1).mean())


def scatter(excerpt: Excerpt, values: Array) -> float:
    """Closeness over all elements, by which causes are ranked. Fitting a kernel's own noise gains nothing."""
    beyond = np.maximum(excerpt.distance(values) - excerpt.actual_cast - excerpt.arithmetic_bound / 4, 0)
    return float(np.log1p(np.fmin(beyond / excerpt.sound_noise, 1e9), where=beyond > 0, out=beyond).sum())


def _has_the_right_size(excerpt: Excerpt, values: Array, bound: Array) -> bool:
    """Regress the error on the candidate's effect. Many elements fix the slope far more finely than one ULP."""
    weights = 1 / np.maximum(excerpt.allowed, excerpt.allowance(values, bound))
    effect, left = (values - excerpt.expected) * weights, (excerpt.actual - values) * weights
    usable = np.isfinite(effect) & (np.abs(left) <= 1)
    if not usable.any() or (excerpt.rounded(values) == excerpt.actual)[usable].mean() > 0.995:
        return True
    effect, left = np.where(usable, effect, 0), np.where(usable, left, 0)
    # A sound kernel's own errors can share a sign along a row, but use little of their bound.
    drift = np.nan_to_num(np.abs(effect) * excerpt.arithmetic_bound * weights, posinf=0)
    lean, variance, power, drift = (
        each.sum(axis=1) for each in (effect * left, (effect * left) ** 2, effect**2, drift)
    )
    in_each_line = np.abs(lean) <= 4 * np.sqrt(variance) + drift / 3 + power / 500
    overall = abs(lean.sum()) <= 4 * np.sqrt(variance.sum()) + drift.sum() / 10 + power.sum() / 1000
    return bool(overall and in_each_line.mean() > 0.8)


def reproduced(excerpt: Excerpt, values: Array, bound: Array) -> Array | None:
    """The elements that match, if the values explain the failure."""
    matched, suspects = excerpt.within(values, bound), excerpt.suspects
    if matched.mean() < NEARLY_ALL or (~matched).sum() > _MISSES_PER_SUSPECT * suspects.sum():
        return None
    # Among so few values, one of many candidates could come close by chance.
    if matched.size < 4 and not (excerpt.error > 1000 * excerpt.allowed).any():
        return None
    return matched if misfit(excerpt, values) <= 0.5 and _has_the_right_size(excerpt, values, bound) else None


def scaled_bound(excerpt: Excerpt, values: Array) -> Array:
    """The sound budget, for values that a fault has made larger."""
    sizes = (np.nan_to_num(np.abs(each), posinf=0).mean(axis=1, keepdims=True) for each in (values, excerpt.expected))
    growth = np.nan_to_num(np.divide(*sizes), nan=1, posinf=1)
    return np.asarray(
        excerpt.bound * np.maximum(growth, 1)
        + (excerpt.bound > 2 * excerpt.arithmetic_bound) * (2 * excerpt.cast_error(values))
    )

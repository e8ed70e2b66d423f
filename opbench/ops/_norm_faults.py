"""Wrong ways to compute a row's statistics and its gradient, shared by the normalisation operators."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.formats import Format
from opbench.maths import narrowed
from opbench.ops.mistakes import narrow_formats, tile_sizes
from opbench.ops.spec import Problem

# From x and epsilon to the mean and the inverse standard deviation.
Statistics = Callable[[Any, float], tuple[Any, Any]]

SCALES: dict[str, tuple[str, Callable[[Any, float], Any]]] = {
    "eps-dropped": ("1/sqrt(var), with no epsilon", lambda variance, epsilon: 1 / np.sqrt(variance)),
    "eps-outside-root": ("1/(sqrt(var)+eps)", lambda variance, epsilon: 1 / (np.sqrt(variance) + epsilon)),
}
STATISTICS_FAULTS = (*SCALES, "narrow-accumulator", "narrow-squares", "unbiased-variance", "padding-counted")
# The weights of the mean term and of the variance term in the gradient.
MISSING_TERMS = {
    "the gradient without its mean(dy*gamma) term": (0, 1),
    "the gradient without its variance term": (1, 0),
    "dy*gamma*inv_std alone, without both correction terms": (0, 0),
}


def sound_scale(variance: Any, epsilon: float) -> Any:
    return 1 / np.sqrt(variance + epsilon)


def row_sum(terms: Any) -> Any:
    return terms.sum(axis=-1, keepdims=True)


def _statistics(
    x: Any,
    epsilon: float,
    *,
    centred: bool,
    scale: Callable[[Any, float], Any] = sound_scale,
    mean_count: int = 0,
    variance_count: int = 0,
    padding: int = 0,
    squares: Format | None = None,
    one_pass: bool = False,
) -> tuple[Any, Any]:
    width = x.shape[-1]
    mean = row_sum(x) / (mean_count or width) if centred else 0.0
    deviations = x if one_pass or not centred else x - mean
    total = row_sum(deviations * deviations if squares is None else narrowed(deviations * deviations, squares))
    variance = (total + padding * mean * mean) / (variance_count or width)
    return mean, scale(np.maximum(variance - mean * mean, 0) if one_pass else variance, epsilon)


def wrong_statistics(problem: Problem, centred: bool) -> Iterator[tuple[str, str, Statistics]]:
    """Each as (fault, description, statistics). RMSNorm is not `centred`."""
    width = problem.shape[-1]
    statistics = partial(_statistics, centred=centred)
    for name, (description, scale) in SCALES.items():
        yield name, description, partial(statistics, scale=scale)
    yield (
        "unbiased-variance",
        "a variance divided by N-1",
        partial(statistics, variance_count=max(width - 1, 1)),
    )
    for fmt in narrow_formats(problem):
        yield "narrow-squares", f"squares held in {fmt.name}", partial(statistics, squares=fmt)
    if centred:
        yield "one-pass-variance", "the variance as E[x^2] - E[x]^2", partial(statistics, one_pass=True)
    for padded in dict.fromkeys(-(-width // tile) * tile for tile in tile_sizes()):
        counted = partial(statistics, mean_count=padded, variance_count=padded, padding=padded - width)
        yield "padding-counted", f"statistics over a row zero-padded from {width} to {padded}", counted
        if centred:
            description = f"a variance that counts (0 - mean)^2 for the padding from {width} to {padded}"
            yield "padding-counted", description, partial(statistics, padding=padded - width)


def gradient(scaled: Any, normalised: Any, inv_std: Any, weights: tuple[int, int] = (1, 1), count: int = 0) -> Any:
    """pd_x from dy*gamma, with its two correction terms weighted, and their sums divided by `count`."""
    count = count or scaled.shape[-1]
    slope = weights[1] * row_sum(scaled * normalised) / count
    drift = row_sum(normalised) / scaled.shape[-1]
    return (scaled - weights[0] * row_sum(scaled) / count - (normalised - drift) * slope) * inv_std

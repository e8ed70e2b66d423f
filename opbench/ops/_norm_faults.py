"""Wrong ways to compute a row's statistics and its gradient, shared by the normalisation operators."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT16, FLOAT32, Array, Format, round_to, ulp
from opbench.formula.maths import narrowed, rounding_residue
from opbench.formula.operator import Problem
from opbench.ops.mistakes import Cancellation, narrow_formats, padded_lengths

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
    deviations_too: bool = False,
    saturate: bool = False,
    one_pass: bool = False,
) -> tuple[Any, Any]:
    width = x.shape[-1]
    mean = row_sum(x) / (mean_count or width) if centred else 0.0
    deviations = x if one_pass or not centred else x - mean
    if squares is None:
        total = row_sum(deviations * deviations)
    else:
        deviations = narrowed(deviations, squares) if deviations_too else deviations
        wide = deviations * deviations
        total = row_sum(narrowed(np.minimum(wide, squares.largest) if saturate else wide, squares))
    variance = (total + padding * mean * mean) / (variance_count or width)
    return mean, scale(np.maximum(variance - mean * mean, 0) if one_pass else variance, epsilon)


def wrong_statistics(problem: Problem, centred: bool) -> Iterator[tuple[str, str, partial[tuple[Any, Any]]]]:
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
    asked = problem.attributes["epsilon"]
    kept = float(round_to(np.float64(asked), FLOAT16))
    if asked < FLOAT16.smallest_normal and abs(kept - asked) > asked / 100:
        underflowed = partial(statistics, scale=lambda variance, epsilon: sound_scale(variance, kept))
        yield "eps-dropped", f"an epsilon that underflows to {kept:.3g} in float16", underflowed
    for fmt in dict.fromkeys([*narrow_formats(problem), FLOAT16]):
        narrow = partial(statistics, squares=fmt)
        yield "narrow-squares", f"squares held in {fmt.name}", narrow
        if fmt == FLOAT16:
            yield "narrow-squares", "squares held in float16, which stop at 65504", partial(narrow, saturate=True)
        yield "narrow-squares", f"values rounded to {fmt.name} and squared in it", partial(narrow, deviations_too=True)
        if centred:
            yield "narrow-squares", f"E[x^2] - E[x]^2 with x^2 held in {fmt.name}", partial(narrow, one_pass=True)
    if centred:
        yield "one-pass-variance", "the variance as E[x^2] - E[x]^2", partial(statistics, one_pass=True)
    for padded in padded_lengths(width):
        counted = partial(statistics, mean_count=padded, variance_count=padded, padding=padded - width)
        yield "padding-counted", f"statistics over a row zero-padded from {width} to {padded}", counted
        if centred:
            description = f"a variance that counts (0 - mean)^2 for the padding from {width} to {padded}"
            yield "padding-counted", description, partial(statistics, padding=padded - width)
            divided = partial(statistics, mean_count=padded, variance_count=padded)
            yield "padding-counted", f"sums divided by the padded {padded}, not {width}", divided
            description = f"a variance divided by the padded {padded}, not {width}"
            yield "padding-counted", description, partial(statistics, variance_count=padded)


def one_pass_variance(x_position: int) -> Cancellation:
    """For a formula whose second sum is that of the squared deviations of this input."""

    def spacings(*inputs: Array) -> list[Array]:
        x = inputs[x_position]
        squares = np.square(x).sum(axis=-1)
        return [ulp(squares / x.shape[-1], FLOAT32, x.shape[-1]), ulp(squares, FLOAT32)]

    return Cancellation("one-pass-variance", 1, "the variance", spacings, "float32 steps of E[x^2]")


def gradient(
    dy: Any,
    gamma: Any,
    normalised: Any,
    inv_std: Any,
    weights: tuple[int, int] = (1, 1),
    count: int = 0,
    gamma_in_sums: tuple[bool, bool] = (True, True),
    stray: Any = None,
    given_mean: Any = None,
) -> Any:
    """pd_x with its two correction terms weighted, and their sums divided by `count`.

    `stray` is what padding adds to the sum of the normalised values. With a `given_mean`, that sum is its
    rounding, which a kernel may ignore.
    """
    scaled = dy * gamma
    count = count or scaled.shape[-1]
    for_mean, for_slope = (scaled if has_gamma else dy for has_gamma in gamma_in_sums)
    slope = weights[1] * row_sum(for_slope * normalised) / count
    drift = (row_sum(normalised) if stray is None else row_sum(normalised) + stray) / scaled.shape[-1]
    if given_mean is not None:
        drift = rounding_residue(drift, of=2 * given_mean * inv_std)
    return (scaled - weights[0] * row_sum(for_mean) / count - (normalised - drift) * slope) * inv_std


def wrong_gradients(width: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each as (fault, description, keywords of `gradient`)."""
    for description, weights in MISSING_TERMS.items():
        yield "term-missing", description, {"weights": weights}
    sums = {"both sums": (False, False), "its mean term": (False, True), "its variance term": (True, False)}
    for which, has_gamma in sums.items():
        yield "term-missing", f"the gradient with gamma left out of {which}", {"gamma_in_sums": has_gamma}
    yield "unbiased-variance", "sums divided by N-1", {"count": max(width - 1, 1)}
    for padded in padded_lengths(width):
        yield "padding-counted", f"sums divided by the padded {padded}, not {width}", {"count": padded}

from collections.abc import Iterator
from functools import partial
from typing import Any

from opbench.formula.operator import Problem
from opbench.ops._norm_faults import (
    STATISTICS_FAULTS,
    Statistics,
    gradient,
    one_pass_variance,
    row_sum,
    sound_scale,
    wrong_gradients,
    wrong_statistics,
)
from opbench.ops.layernorm_backward.formula import layernorm_backward
from opbench.ops.mistakes import Mistake, swapping

FAULTS = (*STATISTICS_FAULTS, "one-pass-variance", "narrow-carry", "term-missing", "outputs-swapped")
CANCELLATIONS = (one_pass_variance(x_position=1),)


def _sound_statistics(x: Any, epsilon: float) -> tuple[Any, Any]:
    return x.mean(axis=-1, keepdims=True), sound_scale(x.var(axis=-1, keepdims=True), epsilon)


def _with(statistics: Statistics, wrong: dict[str, Any], dy: Any, x: Any, gamma: Any, *, epsilon: float) -> Any:
    mean, inv_std = statistics(x, epsilon)
    normalised = (x - mean) * inv_std
    return gradient(dy, gamma, normalised, inv_std, **wrong), dy * normalised, dy


def _textbook(statistics: Statistics, count: int, dy: Any, x: Any, gamma: Any, *, epsilon: float) -> Any:
    """Assumes that the normalised values sum to zero, which a wrong mean breaks."""
    mean, inv_std = statistics(x, epsilon)
    normalised, scaled = (x - mean) * inv_std, dy * gamma
    correction = (row_sum(scaled) + normalised * row_sum(scaled * normalised)) / count
    return (scaled - correction) * inv_std, dy * normalised, dy


def _unnormalised_terms(dy: Any, x: Any, gamma: Any, *, epsilon: float) -> Any:
    return layernorm_backward(dy, x, gamma, epsilon=epsilon)[0], dy, dy


def mistakes(problem: Problem) -> Iterator[Mistake]:
    width = problem.shape[-1]
    for name, description, statistics in wrong_statistics(problem, centred=True):
        yield Mistake(name, description, partial(_with, statistics, {}))
        keywords = statistics.keywords
        if "mean_count" in keywords:
            yield Mistake(name, description, partial(_textbook, statistics, width))
        if "variance_count" in keywords:
            formula = partial(_textbook, statistics, keywords["variance_count"])
            yield Mistake(name, f"{description}, in the gradient's sums too", formula)
    for name, description, wrong in wrong_gradients(width):
        yield Mistake(name, description, partial(_with, _sound_statistics, wrong))
    yield Mistake("term-missing", "pd_gamma as the sum of dy alone", _unnormalised_terms)
    yield swapping(layernorm_backward, 1, 2, "pd_gamma and pd_beta")

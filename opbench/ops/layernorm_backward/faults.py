from collections.abc import Iterator
from functools import partial
from typing import Any

from opbench.ops._norm_faults import (
    MISSING_TERMS,
    STATISTICS_FAULTS,
    Statistics,
    gradient,
    sound_scale,
    wrong_statistics,
)
from opbench.ops.layernorm_backward.formula import layernorm_backward
from opbench.ops.mistakes import Mistake, swapping
from opbench.ops.spec import Problem

FAULTS = (*STATISTICS_FAULTS, "one-pass-variance", "narrow-carry", "term-missing", "outputs-swapped")


def _sound_statistics(x: Any, epsilon: float) -> tuple[Any, Any]:
    return x.mean(axis=-1, keepdims=True), sound_scale(x.var(axis=-1, keepdims=True), epsilon)


def _with(statistics: Statistics, weights: tuple[int, int], dy: Any, x: Any, gamma: Any, *, epsilon: float) -> Any:
    mean, inv_std = statistics(x, epsilon)
    normalised = (x - mean) * inv_std
    return gradient(dy * gamma, normalised, inv_std, weights), dy * normalised, dy


def mistakes(problem: Problem) -> Iterator[Mistake]:
    for name, description, statistics in wrong_statistics(problem, centred=True):
        yield Mistake(name, description, partial(_with, statistics, (1, 1)))
    for description, weights in MISSING_TERMS.items():
        yield Mistake("term-missing", description, partial(_with, _sound_statistics, weights))
    yield swapping(layernorm_backward, 1, 2, "pd_gamma and pd_beta")

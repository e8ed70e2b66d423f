from collections.abc import Iterator
from functools import partial
from typing import Any

from opbench.formula.operator import Problem
from opbench.ops._norm_faults import STATISTICS_FAULTS, Statistics, one_pass_variance, wrong_statistics
from opbench.ops.layernorm.formula import layernorm
from opbench.ops.mistakes import Mistake, swapping

FAULTS = (*STATISTICS_FAULTS, "one-pass-variance", "outputs-swapped")
CANCELLATIONS = (one_pass_variance(x_position=0),)


def _with(statistics: Statistics, x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, ...]:
    mean, inv_std = statistics(x, epsilon)
    return (x - mean) * inv_std * gamma + beta, mean[..., 0], inv_std[..., 0]


def mistakes(problem: Problem) -> Iterator[Mistake]:
    for name, description, statistics in wrong_statistics(problem, centred=True):
        yield Mistake(name, description, partial(_with, statistics))
    yield swapping(layernorm, 1, 2, "mean and inv_std")

from collections.abc import Iterator
from functools import partial
from typing import Any

from opbench.formula.maths import stored
from opbench.formula.operator import Problem
from opbench.ops._norm_faults import STATISTICS_FAULTS, Statistics, wrong_statistics
from opbench.ops.mistakes import Mistake

FAULTS = STATISTICS_FAULTS


def _with(statistics: Statistics, x: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
    _, inv_rms = statistics(x, epsilon)
    return stored(x * inv_rms) * gamma, inv_rms[..., 0]


def mistakes(problem: Problem) -> Iterator[Mistake]:
    for name, description, statistics in wrong_statistics(problem, centred=False):
        yield Mistake(name, description, partial(_with, statistics))

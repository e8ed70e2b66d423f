from collections.abc import Iterator

from opbench.formula.operator import Problem
from opbench.ops.layernorm_grad_beta.formula import layernorm_grad_beta
from opbench.ops.mistakes import Mistake, swapping

FAULTS = ("narrow-accumulator", "narrow-carry", "outputs-swapped", "term-missing")


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield Mistake("term-missing", "pd_gamma as the sum of dy alone", lambda dy, res_for_gamma: (dy, dy))
    yield Mistake("term-missing", "pd_gamma without its factor dy", lambda dy, res_for_gamma: (res_for_gamma, dy))
    yield swapping(layernorm_grad_beta, 0, 1, "pd_gamma and pd_beta")

from collections.abc import Callable, Iterator
from typing import Any

from opbench.formula.maths import stored
from opbench.formula.operator import Problem
from opbench.ops._norm_faults import SCALES, gradient, sound_scale, wrong_gradients
from opbench.ops.layernorm_grad.formula import layernorm_grad
from opbench.ops.mistakes import Mistake, padded_lengths, swapping

FAULTS = (
    *SCALES,
    "narrow-accumulator",
    "term-missing",
    "unbiased-variance",
    "padding-counted",
    "outputs-swapped",
)


def _with(scale: Callable[[Any, Any], Any] = sound_scale, padding: int = 0, **wrong: Any) -> Callable[..., Any]:
    def formula(dy: Any, x: Any, variance: Any, mean: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
        inv_std = scale(variance, stored(epsilon, like=x))
        normalised = (x - mean) * inv_std
        stray = -padding * mean * inv_std if padding else None
        return gradient(dy, gamma, normalised, inv_std, stray=stray, given_mean=mean, **wrong), normalised

    return formula


def mistakes(problem: Problem) -> Iterator[Mistake]:
    width = problem.shape[-1]
    for name, (description, scale) in SCALES.items():
        yield Mistake(name, description, _with(scale))
    for name, description, wrong in wrong_gradients(width):
        yield Mistake(name, description, _with(**wrong))
    for padded in padded_lengths(width):
        description = f"a sum of x - mean that counts the padding from {width} to {padded}"
        yield Mistake("padding-counted", description, _with(padding=padded - width))
    yield swapping(layernorm_grad, 0, 1, "pd_x and res_for_gamma")

from collections.abc import Callable, Iterator
from typing import Any

from opbench.maths import stored
from opbench.ops._norm_faults import MISSING_TERMS, SCALES, gradient, sound_scale
from opbench.ops.layernorm_grad.formula import layernorm_grad
from opbench.ops.mistakes import Mistake, swapping, tile_sizes
from opbench.ops.spec import Problem

FAULTS = (
    *SCALES,
    "narrow-accumulator",
    "term-missing",
    "unbiased-variance",
    "padding-counted",
    "outputs-swapped",
)


def _with(scale: Callable[[Any, Any], Any] = sound_scale, **wrong: Any) -> Callable[..., Any]:
    def formula(dy: Any, x: Any, variance: Any, mean: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
        inv_std = scale(variance, stored(epsilon, like=x))
        normalised = (x - mean) * inv_std
        return gradient(dy * gamma, normalised, inv_std, **wrong), normalised

    return formula


def mistakes(problem: Problem) -> Iterator[Mistake]:
    width = problem.shape[-1]
    for name, (description, scale) in SCALES.items():
        yield Mistake(name, description, _with(scale))
    for description, weights in MISSING_TERMS.items():
        yield Mistake("term-missing", description, _with(weights=weights))
    yield Mistake("unbiased-variance", "sums divided by N-1", _with(count=max(width - 1, 1)))
    for padded in dict.fromkeys(-(-width // tile) * tile for tile in tile_sizes()):
        yield Mistake("padding-counted", f"sums divided by the padded {padded}, not {width}", _with(count=padded))
    yield swapping(layernorm_grad, 0, 1, "pd_x and res_for_gamma")

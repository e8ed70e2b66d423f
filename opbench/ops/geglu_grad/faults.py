import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.formula.maths import erf, stored
from opbench.formula.operator import Problem
from opbench.ops._gated import GELU_SLOPE, ROOT_2_OVER_PI, tanh_argument, tanh_slope, value_and_gate
from opbench.ops._gated_faults import attribute_mistakes, overflows, unguarded_tanh
from opbench.ops.geglu_grad.formula import geglu_grad
from opbench.ops.mistakes import Mistake

FAULTS = ("wrong-gelu", "halves-swapped", "exp-overflow", "term-missing")


def _with(
    slope: Callable[[Any, str], Any],
    dy: Any,
    x: Any,
    gelu: Any,
    *,
    dim: int,
    approximate: str,
    activate_left: bool,
) -> Any:
    value, gate = value_and_gate(x, dim, activate_left)
    parts = [gelu * dy, stored(value * dy) * slope(gate, approximate)]
    return np.concatenate(parts[::-1] if activate_left else parts, axis=dim)


def _unguarded(z: Any, approximate: str) -> Any:
    return tanh_slope(z, unguarded_tanh(z)) if approximate == "tanh" else GELU_SLOPE[approximate](z)


def _cdf_alone(z: Any, approximate: str) -> Any:
    return 0.5 * (1 + (np.tanh(tanh_argument(z)) if approximate == "tanh" else erf(z / math.sqrt(2))))


def _density_alone(z: Any, approximate: str) -> Any:
    return GELU_SLOPE[approximate](z) - _cdf_alone(z, approximate)


def _without_cubic(z: Any, approximate: str) -> Any:
    t = np.tanh(tanh_argument(z))
    return 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * ROOT_2_OVER_PI


def _overflowing(spoil: Callable[[Any, Any], Any], z: Any, approximate: str) -> Any:
    return spoil(z, GELU_SLOPE[approximate](z))


def _stores_swapped(*inputs: Any, dim: int, **attributes: Any) -> Any:
    return np.concatenate(np.split(geglu_grad(*inputs, dim=dim, **attributes), 2, axis=dim)[::-1], axis=dim)


def _loads_swapped(*inputs: Any, activate_left: bool, **attributes: Any) -> Any:
    return _stores_swapped(*inputs, activate_left=not activate_left, **attributes)


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield from attribute_mistakes(problem)
    yield Mistake("exp-overflow", "tanh as (e-1)/(e+1) with an unguarded float32 exp", partial(_with, _unguarded))
    yield Mistake("term-missing", "GELU's derivative without its gate*density term", partial(_with, _cdf_alone))
    yield Mistake("term-missing", "GELU's derivative without its distribution term", partial(_with, _density_alone))
    if problem.attributes["approximate"] == "tanh":
        yield Mistake("term-missing", "GELU's derivative without its cubic's share", partial(_with, _without_cubic))
    yield Mistake("halves-swapped", "the halves of dx stored in each other's place", _stores_swapped)
    yield Mistake("halves-swapped", "the halves of x read in each other's place", _loads_swapped)
    for description, spoil in overflows():
        yield Mistake("exp-overflow", description, partial(_with, partial(_overflowing, spoil)))

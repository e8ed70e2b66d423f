import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.maths import erf, stored
from opbench.ops._gated import GELU_SLOPE, tanh_argument, tanh_slope, value_and_gate
from opbench.ops._gated_faults import attribute_mistakes, unguarded_tanh
from opbench.ops.mistakes import Mistake
from opbench.ops.spec import Problem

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


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield from attribute_mistakes(problem)
    yield Mistake("exp-overflow", "tanh as (e-1)/(e+1) with an unguarded float32 exp", partial(_with, _unguarded))
    yield Mistake("term-missing", "GELU's derivative without its gate*density term", partial(_with, _cdf_alone))

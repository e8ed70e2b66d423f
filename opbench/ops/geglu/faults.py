from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from opbench.formula.maths import stored
from opbench.formula.operator import Problem
from opbench.ops._gated import GELU, value_and_gate
from opbench.ops._gated_faults import attribute_mistakes, overflows, unguarded_tanh
from opbench.ops.geglu.formula import geglu
from opbench.ops.mistakes import Mistake, swapping

FAULTS = ("wrong-gelu", "halves-swapped", "exp-overflow", "outputs-swapped")


def _unguarded(x: Any, *, dim: int, approximate: str, activate_left: bool) -> tuple[Any, ...]:
    if approximate != "tanh":
        return geglu(x, dim=dim, approximate=approximate, activate_left=activate_left)
    value, gate = value_and_gate(x, dim, activate_left)
    gelu = 0.5 * gate * (1 + unguarded_tanh(gate))
    return value * stored(gelu), gelu


def _overflowing(spoil: Callable[[Any, Any], Any], x: Any, *, dim: int, approximate: str, activate_left: bool) -> Any:
    value, gate = value_and_gate(x, dim, activate_left)
    gelu = spoil(gate, GELU[approximate](gate))
    return value * stored(gelu), gelu


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield from attribute_mistakes(problem)
    yield Mistake("exp-overflow", "tanh as (e-1)/(e+1) with an unguarded float32 exp", _unguarded)
    for description, spoil in overflows():
        yield Mistake("exp-overflow", description, partial(_overflowing, spoil))
    yield swapping(geglu, 0, 1, "y and gelu")

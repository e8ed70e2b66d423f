"""How far stored values are from fresh ones, and whether float64 rounding explains it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import FLOAT64, Array, Format, round_to, ulp, widen
from opbench.errors import CaseError
from opbench.formula import reference
from opbench.formula.operator import Problem, Tensor
from opbench.formula.precision import Precision

# Two CPUs may each use their budget, and a maths library may be a few times worse than the budget assumes.
_BUDGETS = 8
_LAST_BITS = 2.0**-47


@dataclass(frozen=True)
class Change:
    name: str
    count: int
    size: int
    max_abs: float
    max_ulp: float


def _same(first: Array, second: Array) -> Array:
    """The sign and payload of a NaN differ between CPUs."""
    return (first == second) | (np.isnan(first) & np.isnan(second))


def measure(name: str, old: Array, new: Array, fmt: Format) -> Change | None:
    """None if two stored tensors of one size hold the same values."""
    count, max_abs, max_ulp = 0, 0.0, 0.0
    for span in blocks.spans(new.size, blocks.BLOCK_ELEMENTS):
        before, after = (widen(tensor.reshape(-1)[span], np.float64) for tensor in (old, new))
        differs = ~_same(before, after)
        if differs.any():
            distance = np.nan_to_num(np.abs(before - after)[differs], nan=np.inf, posinf=np.inf)
            count += distance.size
            max_abs = max(max_abs, float(distance.max()))
            max_ulp = max(max_ulp, float((distance / ulp(after[differs], fmt)).max()))
    return Change(name, count, new.size, max_abs, max_ulp) if count else None


def _deriving(problem: Problem, tensor: Tensor) -> Problem:
    """The problem whose one output is a derived input."""
    place = [each.name for each in problem.op.inputs].index("x")

    def formula(*inputs: Any, **attributes: Any) -> Any:
        assert tensor.derive is not None
        return tensor.derive(inputs[place], **attributes)

    op = replace(problem.op, formula=formula, outputs=(tensor,), partition=lambda *_: problem.partition)
    return replace(problem, op=op)


def is_rounding_noise(problem: Problem, name: str, old: Array, fmt: Format) -> bool:
    """Whether another CPU could have stored `old` for an output or a derived input, rounding it to `fmt`.

    The allowance is the budget of the formula in float64, so it follows cancellation and is nil elsewhere.
    """
    derived = next((tensor for tensor in problem.op.inputs if tensor.name == name), None)
    saturates = derived is None and problem.precision.saturates and fmt != FLOAT64
    problem = replace(problem, dtype=FLOAT64, precision=Precision(FLOAT64, FLOAT64))
    problem = problem if derived is None else _deriving(problem, derived)

    def fits(piece: reference.Piece) -> bool:
        stored = widen(np.atleast_1d(problem.partition.view(name, old))[piece.index], np.float64)
        values = piece.expected
        size = np.nan_to_num(np.abs(values), posinf=0.0)
        # With no budget, a row's largest value stands in for the terms that may have cancelled.
        if hasattr(piece.values, "error"):
            slack = _LAST_BITS * size + np.nan_to_num(_BUDGETS * piece.values.error, posinf=0.0)
        else:
            slack = _LAST_BITS * np.atleast_1d(size).max(axis=-1, keepdims=True)
        limit = fmt.largest if saturates else np.inf
        low, high = (round_to(np.clip(values + step, -limit, limit), fmt) for step in (-slack, slack))
        return bool((((low <= stored) & (stored <= high)) | _same(stored, low)).all())

    try:
        return all(reference.visit_expected(problem, [name], fits, with_budget=True))
    except CaseError:
        return all(reference.visit_expected(problem, [name], fits, with_budget=False))

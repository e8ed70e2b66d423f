"""Keeping the sine and cosine of a table, such as RoPE's angles, among a formula's steps.

Computed from no input, they would be constants, and count as nearly exact. But a kernel works the angles out in
float32, and at a far position their rounding costs much more than that of the results.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from opbench.formula import nodes
from opbench.formula.traced import Traced

_PERIODIC = ("sin", "cos", "tan")


def _on_traced(function: Callable[..., Any], angles: Any, **options: Any) -> Any:
    is_table = isinstance(angles, np.ndarray) and angles.dtype == np.float64
    return function(Traced(nodes.constant(angles)) if is_table else angles, **options)


class _NumPy(ModuleType):
    def __getattr__(self, name: str) -> Any:
        return partial(_on_traced, getattr(np, name)) if name in _PERIODIC else getattr(np, name)


def with_traced_angles(formula: Callable[..., Any]) -> Callable[..., Any] | None:
    """A copy in which np.sin and np.cos of a plain array are traced. None if its module calls neither."""
    if not isinstance(formula, FunctionType):
        return None
    module = formula.__globals__
    own = {name: each for name, each in module.items() if isinstance(each, FunctionType) and each.__globals__ is module}
    if all(set(_PERIODIC).isdisjoint(each.__code__.co_names) for each in (formula, *own.values())):
        return None
    changed = {name: _NumPy(np.__name__) if each is np else each for name, each in module.items()}

    def copy(function: FunctionType) -> FunctionType:
        result = FunctionType(function.__code__, changed, None, function.__defaults__, function.__closure__)
        result.__kwdefaults__ = function.__kwdefaults__
        return result

    changed.update({name: copy(each) for name, each in own.items()})
    return copy(formula)

"""Operations that only move elements, and move their bounds with them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opbench.formula.budget.tracked import Tracked, rule, unsupported


def _moved(a: Tracked, move: Callable[[Any], Any]) -> Any:
    values = move(a.value)
    is_uniform = np.ndim(a.relative) == 0 and np.ndim(a.absolute) == 0
    if isinstance(values, list):
        if is_uniform:
            return [Tracked(part, a.model, a.relative, a.absolute) for part in values]
        return [Tracked(part, a.model, 0.0, error) for part, error in zip(values, move(a.full_error), strict=True)]
    if is_uniform:
        return Tracked(values, a.model, a.relative, a.absolute)
    return Tracked(values, a.model, absolute=move(a.full_error))


@rule("getitem")
def getitem(host: Tracked, a: Tracked, index: Any) -> Tracked:
    if any(isinstance(part, Tracked) for part in (index if isinstance(index, tuple) else (index,))):
        unsupported("an index computed from tensor values (np.where can replace a mask)")
    return _moved(a, lambda array: array[index])


@rule("astype")
def astype(host: Tracked, a: Tracked, dtype: Any, *, copy: bool = True) -> Tracked:
    if np.dtype(dtype) != np.float64:
        unsupported(f".astype({np.dtype(dtype).name}), which would take the reference out of float64")
    return Tracked(a.value.astype(np.float64), host.model, a.relative, a.absolute)


def _mover(function: Callable[..., Any], *names: str) -> None:
    @rule(function.__name__, *names)
    def apply(host: Tracked, a: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(each, Tracked) for each in (*args, *options.values())):
            unsupported(f"np.{function.__name__} with an argument computed from tensor values")
        return _moved(host.lift(a), lambda array: function(array, *args, **options))


def _joiner(function: Callable[..., Any]) -> None:
    @rule(function.__name__)
    def apply(host: Tracked, parts: Any, *args: Any, **options: Any) -> Tracked:
        lifted = [host.lift(part) for part in parts]
        errors = function([part.full_error for part in lifted], *args, **options)
        return Tracked(function([part.value for part in lifted], *args, **options), host.model, 0.0, errors)


def _shape_only(function: Callable[..., Any]) -> None:
    @rule(function.__name__)
    def apply(host: Tracked, a: Tracked, *args: Any, **options: Any) -> Any:
        result = function(a.value, *args, **options)
        return host.lift(result) if isinstance(result, np.ndarray) else result


for _name in (
    "array_split", "broadcast_to", "copy", "expand_dims", "flip", "moveaxis", "repeat", "reshape", "roll",
    "split", "squeeze", "swapaxes", "take", "tile", "transpose", "tril", "triu",
):  # fmt: skip
    _mover(getattr(np, _name))
_mover(np.ravel, "flatten")
for _name in ("concatenate", "hstack", "stack", "vstack"):
    _joiner(getattr(np, _name))
for _name in ("full_like", "ndim", "ones_like", "shape", "size", "zeros_like"):
    _shape_only(getattr(np, _name))

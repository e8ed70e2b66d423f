"""Arrays on which a NumPy formula runs in the compute dtype: every step rounds, and nothing is tiled."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT32, Array, Format, round_to
from opbench.formula import maths
from opbench.sim.arithmetic import Arithmetic


class Rounded(np.ndarray[Any, np.dtype[Any]]):
    """A float32 carrier whose operations round as the machine's do."""

    arithmetic: Arithmetic

    @staticmethod
    def of(values: Any, arithmetic: Arithmetic) -> "Rounded":
        array = np.asarray(values, np.float32).view(Rounded)
        array.arithmetic = arithmetic
        return array

    def __array_finalize__(self, source: Any) -> None:
        if hasattr(source, "arithmetic"):
            self.arithmetic = source.arithmetic

    def _wrap(self, result: Any, fmt: Format | None = None) -> Any:
        if isinstance(result, list | tuple) and not hasattr(result, "_fields"):
            return type(result)(self._wrap(each, fmt) for each in result)
        if isinstance(result, Rounded) or not isinstance(result, np.ndarray | np.floating):
            return result
        if result.dtype.kind != "f":
            return result
        fmt = fmt or self.arithmetic.precision.compute
        return Rounded.of(self.arithmetic.rounded(np.asarray(result), fmt), self.arithmetic)

    def _operand(self, operand: Any) -> Any:
        if isinstance(operand, Rounded):
            return np.asarray(operand, np.float64)
        if np.asarray(operand).dtype.kind == "f":
            return round_to(np.asarray(operand, np.float64), self.arithmetic.precision.compute)
        return operand

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        options.pop("dtype", None)
        accumulate = self.arithmetic.precision.accumulate
        if ufunc is np.add and method == "accumulate":
            result = self._wrap(self.arithmetic.scan(np.asarray(inputs[0]), options.get("axis", 0)), accumulate)
        elif ufunc is np.add and method == "reduce" and options.get("where", True) is True:
            result = self._wrap(self._sum(np.asarray(inputs[0]), **options), accumulate)
        elif ufunc is np.matmul:
            result = self._wrap(np.matmul(*(np.asarray(each, np.float32) for each in inputs)))
        else:
            result = self._wrap(getattr(ufunc, method)(*map(self._operand, inputs), **options))
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def _sum(self, terms: Array, axis: Any = 0, keepdims: bool = False, initial: float = 0, **_: Any) -> Array:
        """A pair tree, whose bits depend neither on NumPy's version nor on the layout."""
        axes = list(range(terms.ndim)) if axis is None else [each % terms.ndim for each in np.atleast_1d(axis)]
        moved = np.moveaxis(terms, axes, range(-len(axes), 0))
        total = self.arithmetic.tree_sum(moved.reshape(*moved.shape[: terms.ndim - len(axes)], -1))[..., 0]
        total = self.arithmetic.accumulate(total, float(initial))
        return np.expand_dims(total, axes) if keepdims else total

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._wrap(super().__array_function__(function, types, args, kwargs))

    def _erf(self) -> Any:
        return self._wrap(maths.erf(np.asarray(self, np.float64)))

    def _narrowed(self, fmt: Format) -> Any:
        return self._wrap(round_to(np.asarray(self), fmt), FLOAT32)

    def _pointwise(self, function: Callable[[Any], Any]) -> Any:
        return function(self)

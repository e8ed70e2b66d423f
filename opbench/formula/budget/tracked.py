"""A float64 array that also carries a bound on the error that sound arithmetic could have made so far."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partialmethod
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from opbench.arrays.formats import FLOAT16, Array, Format, Shape, format_of, round_to, ulp, widen
from opbench.arrays.lookup import table_arguments, table_index
from opbench.errors import CaseError
from opbench.formula.budget import exactness
from opbench.formula.precision import Precision

# A number, or an array that broadcasts against the value.
Bound: TypeAlias = Any
Rule = TypeVar("Rule", bound=Callable[..., Any])
_RULES: dict[str, Callable[..., Any]] = {}


@dataclass(frozen=True)
class ErrorModel:
    precision: Precision
    storage: Format
    # Whether sums are really carried out in the accumulator's dtype, which triples their cost.
    measured: bool = False
    # Only a formula that compares values needs to know which of them are exact.
    follows_exactness: bool = False

    @property
    def unit(self) -> float:
        return self.precision.compute.unit_roundoff

    @property
    def tiny(self) -> float:
        return underflow(self.precision.compute)


def underflow(fmt: Format) -> float:
    """What one step can lose near zero. Chips flush subnormals, except those of float16."""
    return fmt.smallest_subnormal / 2 if fmt == FLOAT16 else fmt.smallest_normal


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the rule for the NumPy functions or ufuncs of these names."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def unsupported(call: str) -> NoReturn:
    raise CaseError(
        f"the formula uses {call}, for which `auto` cannot derive a budget; "
        "an explicit tolerance (rtol and atol, or a named standard) still works"
    )


def is_zero(bound: Bound) -> bool:
    return isinstance(bound, float) and bound == 0


def plus(*bounds: Bound) -> Bound:
    """Add bounds, the small ones first, so that few additions run at full size."""
    terms = sorted((each for each in bounds if not is_zero(each)), key=_extent)
    return sum(terms[1:], terms[0]) if terms else 0.0


def _extent(bound: Bound) -> int:
    return 0 if isinstance(bound, float) or bound.ndim == 0 else 1 + (bound.shape[-1] > 1)


class Tracked(NDArrayOperatorsMixin):
    """The bound is `relative * abs(value) + absolute`.

    Both parts stay numbers or one value a row for as long as they can, which saves most full-size passes.
    """

    def __init__(self, value: Any, model: ErrorModel, relative: Bound = 0.0, absolute: Bound = 0.0) -> None:
        self.value: Array = np.asarray(value)
        self.model = model
        self.relative = relative
        self.absolute = absolute
        self._magnitude: Array | None = None
        self._error: Bound = None
        self._exact: Any = False

    @staticmethod
    def input(stored: Array, model: ErrorModel) -> "Tracked":
        tensor = Tracked(widen(stored, np.float64), model)
        compute, fmt = model.precision.compute, format_of(stored)
        if not compute.holds(fmt):
            tensor.relative = model.unit * (2 if model.precision.truncates else 1)
        if fmt.smallest_subnormal < compute.smallest_normal:
            subnormal = tensor.magnitude < compute.smallest_normal
            if subnormal.any() and tensor.value[subnormal].any():
                tensor.absolute = tensor.magnitude * subnormal
        return tensor

    def lift(self, operand: Any) -> "Tracked":
        """`operand` under this array's model. A constant that the compute dtype cannot hold is inexact."""
        if isinstance(operand, Tracked):
            return operand
        if isinstance(operand, int | float):
            return Tracked(float(operand), self.model, absolute=_scalar_error(float(operand), self.model))
        value = np.asarray(operand, np.float64)
        return Tracked(value, self.model, absolute=_constant_error(value, self.model))

    def step(self, value: Any, relative: Bound, *absolute: Bound) -> "Tracked":
        """The result of one more operation."""
        return Tracked(value, self.model, relative, plus(self.model.tiny, *absolute))

    @property
    def magnitude(self) -> Array:
        if self._magnitude is None:
            self._magnitude = np.abs(self.value, dtype=np.float64)
        return self._magnitude

    @property
    def is_exact(self) -> bool:
        return is_zero(self.relative) and is_zero(self.absolute)

    @property
    def error(self) -> Bound:
        """The bound as one term. An Inf or NaN value has none, and a bound that is NaN is infinite."""
        if self._error is None:
            self._error = self._whole_bound()
        return self._error

    def _whole_bound(self) -> Bound:
        error = self.absolute if is_zero(self.relative) else plus(self.relative * self.magnitude, self.absolute)
        if np.asarray(error).max(initial=0) < np.inf:
            return error
        return np.where(np.isfinite(self.value), np.where(np.isnan(error), np.inf, error), 0.0)

    @property
    def doubt(self) -> Bound:
        """The bound as a comparison sees it: none where the value is known to be exact."""
        return self.error if self._exact is False else np.where(self._exact, 0.0, self.error)

    @property
    def full_error(self) -> Array:
        return np.broadcast_to(self.error, self.value.shape)

    def _call(self, name: str, shown: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name not in _RULES:
            unsupported(shown)
        if options.get("dtype") in (np.float64, float):
            del options["dtype"]
        try:
            result = _RULES[name](self, *args, **options)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise
            unsupported(f"{shown} with these arguments ({', '.join(options) or 'positional'})")
        if self.model.follows_exactness and name in exactness.FOLLOWED:
            masks = [each.is_exact or each._exact for each in args if isinstance(each, Tracked)]
            rest = dict(zip(["axis"], args[len(masks) :], strict=False)) | options
            compute = self.model.precision.compute
            result._exact = exactness.exact_elements(name, masks, args[0].value, result.value, compute, rest)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__.removesuffix(" (vectorized)") + ("" if method == "__call__" else f".{method}")
        out = options.pop("out", None)
        result = self._call(name, f"np.{name}", tuple(map(self.lift, inputs)), options)
        if out is None:
            return result
        if not isinstance(out[0], Tracked):
            unsupported(f"np.{name} in place on a plain array")
        vars(out[0]).update(vars(result))
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        module = function.__module__.replace("numpy", "np")
        name = function.__name__ if module == "np" else f"{module}.{function.__name__}"
        return self._call(name, f"{module}.{function.__name__}", args, dict(kwargs))

    def _method(self, name: str, *args: Any, **options: Any) -> Any:
        return self._call(name, f".{name}()", (self, *args), options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if not callable(getattr(np.ndarray, name)):
            unsupported(f".{name}")
        return lambda *args, **options: self._method(name, *args, **options)

    __getitem__ = partialmethod(_method, "getitem")
    _erf = partialmethod(_method, "erf")
    _row_variance = partialmethod(_method, "row_variance")
    _sum_of_weights = partialmethod(_method, "sum_of_weights")

    def __setitem__(self, index: Any, value: Any) -> None:
        unsupported("assignment to part of an array (np.where and np.concatenate can replace it)")

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        unsupported("a conversion to a plain array (np.asarray, np.array or np.vectorize)")

    def __float__(self) -> NoReturn:
        unsupported("a conversion to a Python number (float() or the math module)")

    def __bool__(self) -> NoReturn:
        unsupported("a Python `if` on tensor values (np.where can replace it)")

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator["Tracked"]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any) -> "Tracked":
        return self._method("reshape", shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tracked":
        return self._method("transpose", axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> "Tracked":
        return self.transpose()

    @property
    def mT(self) -> "Tracked":
        return self._method("swapaxes", -1, -2)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> int:
        return self.value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    def _stored(self, operand: Any, is_statistic: bool) -> Any:
        precision, storage = self.model.precision, self.model.storage
        if storage.holds(precision.compute) or (is_statistic and precision.statistics != "storage"):
            return operand
        value = self.lift(operand)
        if not (is_statistic or precision.truncates):
            # A kernel keeps the value or rounds it to a known neighbour, so only that distance is allowed.
            # The bound doubles, because within it the kernel's value may fall nearer the other neighbour.
            magic = ulp(value.value, storage, 1.5 * 2.0**52)
            distance = np.abs((value.value + magic) - magic - value.value)
            return Tracked(value.value, self.model, 2 * value.relative, plus(2 * value.absolute, distance))
        spacing = ulp(value.value, storage, 1.0 if precision.truncates else 0.5)
        return Tracked(value.value, self.model, value.relative, plus(value.absolute, spacing))

    def _rounding_residue(self, of: "Tracked") -> "Tracked":
        omitted = np.minimum(self.magnitude, ulp(of.value, self.model.storage, 0.5))
        return Tracked(self.value, self.model, self.relative, plus(self.absolute, omitted))

    def _narrowed(self, fmt: Format) -> "Tracked":
        # A value within its bound of a tie may round either way.
        low, high = round_to(self.value - self.error, fmt), round_to(self.value + self.error, fmt)
        return Tracked(round_to(self.value, fmt), self.model, absolute=np.where(low == high, 0.0, high - low))

    def _pointwise(self, function: Callable[[Any], Any]) -> Any:
        index = table_index(self.value) if self.is_exact else None
        if index is None:
            result = function(self)
            return Tracked(result.value, self.model, absolute=result.error)
        values, errors = _table(function, ErrorModel(self.model.precision, self.model.storage))
        return Tracked(values.take(index, mode="clip"), self.model, absolute=errors.take(index, mode="clip"))


def _constant_error(value: Array, model: ErrorModel) -> Bound:
    inexact = (round_to(value, model.precision.compute) != value) & np.isfinite(value)
    return np.where(inexact, model.unit * np.abs(value) + model.tiny, 0.0) if inexact.any() else 0.0


@lru_cache(maxsize=1 << 10)
def _scalar_error(value: float, model: ErrorModel) -> float:
    return float(_constant_error(np.asarray(value), model))


@cache
def _table(function: Callable[[Any], Any], model: ErrorModel) -> tuple[Array, Array]:
    values, errors = np.empty((2, 32, len(table_arguments()) // 32))
    for row, arguments in enumerate(np.split(table_arguments(), 32)):
        result = function(Tracked(arguments.astype(np.float64), model))
        values[row], errors[row] = result.value, result.error
    return values.ravel(), errors.ravel()

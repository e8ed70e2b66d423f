"""Bounds for operations that choose among their operands: max, min, clip, comparisons and where."""

from typing import Any

import numpy as np

from opbench.formula.budget.tracked import Tracked, plus, rule


def _extreme(host: Tracked, choose: Any, sign: int, operands: tuple[Tracked, ...], **options: Any) -> Tracked:
    value = choose(*(each.value for each in operands), **options)
    if all(each.is_exact for each in operands):
        return Tracked(value, host.model)
    reach = choose(*(each.value + sign * each.error for each in operands), **options)
    return Tracked(value, host.model, absolute=np.where(np.isfinite(value), np.abs(reach - value), 0.0))


@rule("maximum")
def maximum(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    return _extreme(host, np.maximum, 1, (a, b))


@rule("minimum")
def minimum(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    return _extreme(host, np.minimum, -1, (a, b))


@rule("max", "amax")
def largest(host: Tracked, a: Tracked, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    return _extreme(host, np.max, 1, (a,), axis=axis, keepdims=keepdims)


@rule("min", "amin")
def smallest(host: Tracked, a: Tracked, axis: Any = None, *, keepdims: bool = False) -> Tracked:
    return _extreme(host, np.min, -1, (a,), axis=axis, keepdims=keepdims)


@rule("clip")
def clip(host: Tracked, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tracked:
    result = host.lift(a)
    low, high = (None if each is None else host.lift(each) for each in (_given(a_min, min), _given(a_max, max)))
    if low is not None and high is not None and result.is_exact and low.is_exact and high.is_exact:
        return Tracked(result.value.clip(low.value, high.value), host.model)
    result = result if low is None else maximum(host, result, low)
    return result if high is None else minimum(host, result, high)


def _given(first: Any, second: Any) -> Any:
    return second if first is None else first


# A condition is a boolean value whose bound is 1 wherever a sound kernel could decide otherwise.
def _comparison(ufunc: np.ufunc) -> None:
    @rule(ufunc.__name__)
    def compare(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
        slack = plus(a.doubt, b.doubt)
        doubtful = (np.abs(np.subtract(a.value, b.value, dtype=np.float64)) <= slack) & (slack > 0)
        return Tracked(ufunc(a.value, b.value), host.model, absolute=doubtful * 1.0 if doubtful.any() else 0.0)


def _connective(ufunc: np.ufunc, *names: str) -> None:
    @rule(ufunc.__name__, *names)
    def connect(host: Tracked, *operands: Tracked) -> Tracked:
        doubt = plus(*(each.error for each in operands))
        return Tracked(ufunc(*(each.value for each in operands)), host.model, absolute=np.minimum(doubt, 1.0))


for _ufunc in (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal):
    _comparison(_ufunc)
_connective(np.logical_and, "bitwise_and")
_connective(np.logical_or, "bitwise_or")
_connective(np.logical_not, "invert")


@rule("sign")
def sign(host: Tracked, a: Tracked) -> Tracked:
    return Tracked(np.sign(a.value), host.model, absolute=2.0 * ((a.magnitude <= a.doubt) & (a.doubt > 0)))


@rule("where")
def where(host: Tracked, condition: Any, if_true: Any, if_false: Any) -> Tracked:
    test, a, b = host.lift(condition), host.lift(if_true), host.lift(if_false)
    error: Any = np.where(test.value, a.error, b.error)
    if not test.is_exact:
        either = np.abs(np.subtract(a.value, b.value, dtype=np.float64)) + np.maximum(a.error, b.error)
        error = np.where(test.error > 0, either, error)
    return Tracked(np.where(test.value, a.value, b.value), host.model, absolute=error)

"""Bounds for elementwise arithmetic. Each rule takes the array that NumPy dispatched on, then its operands."""

import math
from typing import Any

import numpy as np

from opbench.formula import maths
from opbench.formula.budget.tracked import Bound, Tracked, is_zero, plus, rule

# Unit roundoffs allowed to an instruction that is not correctly rounded: 2 ULP, then one rounding.
INSTRUCTION = 5


@rule("add")
def add(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    return host.step(np.add(a.value, b.value, dtype=np.float64), host.model.unit, a.error, b.error)


@rule("subtract")
def subtract(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    return host.step(np.subtract(a.value, b.value, dtype=np.float64), host.model.unit, a.error, b.error)


@rule("negative")
def negative(host: Tracked, a: Tracked) -> Tracked:
    return Tracked(-a.value, host.model, a.relative, a.absolute)


@rule("absolute", "fabs")
def absolute(host: Tracked, a: Tracked) -> Tracked:
    return Tracked(a.magnitude, host.model, a.relative, a.absolute)


def _as_relative(factor: Tracked, other: Tracked) -> Tracked:
    """Restate the bound of a number or a row statistic as relative, so that the product's bound stays small."""
    if is_zero(factor.absolute) or factor.shape[-1:] not in ((), (1,)) or other.shape[-1:] in ((), (1,)):
        return factor
    usable = factor.magnitude > 1e-150
    relative = np.where(usable, factor.error / factor.magnitude, 0.0)
    rest = 0.0 if usable.all() else np.where(usable, 0.0, factor.error)
    return Tracked(factor.value, factor.model, relative, rest)


def _carried(a: Tracked, b: Tracked) -> Bound:
    """What the absolute part of a's bound becomes in a * b."""
    if is_zero(a.absolute):
        return 0.0
    if is_zero(b.relative):
        return a.absolute * b.magnitude
    if b.shape[-1:] in ((), (1,)):
        return a.absolute * (b.magnitude * (1 + b.relative))
    return a.absolute * (1 + b.relative) * b.magnitude


@rule("multiply")
def multiply(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    a, b = _as_relative(a, b), _as_relative(b, a)
    relative = plus(a.relative, b.relative, _product(a.relative, b.relative), host.model.unit)
    if a is b and not is_zero(a.absolute):
        carried = [a.absolute * (2 + 2 * a.relative) * a.magnitude]
    else:
        carried = [_carried(a, b), _carried(b, a)]
    value = np.multiply(a.value, b.value, dtype=np.float64)
    return host.step(value, relative, _product(a.absolute, b.absolute), *carried)


def _product(first: Bound, second: Bound) -> Bound:
    return 0.0 if is_zero(first) or is_zero(second) else first * second


@rule("square")
def square(host: Tracked, a: Tracked) -> Tracked:
    return multiply(host, a, a)


@rule("divide", "true_divide")
def divide(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    least = np.maximum(b.magnitude - b.error, 0.0)
    growth = 0.0 if b.is_exact else b.error / least
    relative = plus(a.relative, growth, _product(a.relative, growth), INSTRUCTION * host.model.unit)
    value, carried = a.value / b.value, 0.0 if is_zero(a.absolute) else a.absolute / least
    # A divisor this large has overflowed, or its reciprocal is flushed, as in a sigmoid's tail. The result is 0.
    huge = min(host.model.precision.compute.largest, 1 / host.model.tiny)
    lost = np.where(b.magnitude > huge, np.abs(value), 0.0) if b.magnitude.max(initial=0) > huge else 0.0
    return host.step(value, relative, carried, lost)


@rule("reciprocal")
def reciprocal(host: Tracked, a: Tracked) -> Tracked:
    return divide(host, host.lift(1), a)


def _power_roundoff(host: Tracked, a: Tracked, exponent: Any) -> Bound:
    """Admits a power made as exp(y * ln x), whose error grows with the size of y * ln x."""
    logarithm = np.abs(np.log(np.clip(a.magnitude, 1e-300, 1e300)))
    return (INSTRUCTION + 4 * np.abs(exponent) * logarithm) * host.model.unit


@rule("sqrt")
def sqrt(host: Tracked, a: Tracked) -> Tracked:
    root = np.sqrt(a.value)
    if a.is_exact:
        return host.step(root, _power_roundoff(host, a, 0.5))
    reach = np.maximum(root + np.sqrt(np.maximum(a.value - a.error, 0.0)), np.sqrt(a.error))
    change = np.where(np.isinf(a.error), np.inf, a.error / np.maximum(reach, 1e-300))
    return host.step(root, _power_roundoff(host, a, 0.5), change)


@rule("power", "pow", "float_power")
def power(host: Tracked, a: Tracked, b: Tracked) -> Tracked:
    if b.size == 1 and b.ndim == 0 and b.is_exact and float(b.value) in (0.5, 2):
        return sqrt(host, a) if b.value == 0.5 else square(host, a)
    value = np.power(a.value, b.value, dtype=np.float64)
    change = 0.0
    for base in (a.magnitude + a.error, np.maximum(a.magnitude - a.error, 0.0)):
        for exponent in [b.value] if b.is_exact else [b.value + b.error, b.value - b.error]:
            change = np.maximum(change, np.abs(base**exponent - np.abs(value)))
    return host.step(value, _power_roundoff(host, a, b.value), change)


@rule("exp")
def exp(host: Tracked, a: Tracked) -> Tracked:
    # The cap keeps the bound of exp(-inf) finite; no format has a result beyond it.
    roundoff = (INSTRUCTION + 2 * a.magnitude.clip(0, 1000)) * host.model.unit
    value = np.exp(a.value)
    if a.is_exact:
        return host.step(value, roundoff)
    return host.step(value, roundoff, np.exp(a.value + a.error) - value)


@rule("expm1")
def expm1(host: Tracked, a: Tracked) -> Tracked:
    value, roundoff = np.expm1(a.value), (INSTRUCTION + 2 * a.value.clip(0, 1000)) * host.model.unit
    return host.step(value, roundoff, np.expm1(a.value + a.error) - value)


@rule("log1p")
def log1p(host: Tracked, a: Tracked) -> Tracked:
    return host.step(np.log1p(a.value), INSTRUCTION * host.model.unit, a.error / np.maximum(1 + a.value - a.error, 0.0))


@rule("log")
def log(host: Tracked, a: Tracked) -> Tracked:
    change = a.error / np.maximum(a.value - a.error, 0.0)
    # Near 1, hardware logarithms are accurate only in absolute terms.
    return host.step(np.log(a.value), INSTRUCTION * host.model.unit, change, INSTRUCTION * host.model.unit)


def _nearest_zero(a: Tracked) -> Any:
    """Where within its bound the operand of tanh or erf meets the steepest slope."""
    return (a.magnitude - a.error).clip(0, np.inf)


@rule("tanh")
def tanh(host: Tracked, a: Tracked) -> Tracked:
    change = 0.0 if a.is_exact else (1 - np.tanh(_nearest_zero(a)) ** 2) * a.error
    return host.step(np.tanh(a.value), 0.0, change, 6 * host.model.unit)


@rule("erf")
def erf(host: Tracked, a: Tracked) -> Tracked:
    change = 0.0 if a.is_exact else 2 / math.sqrt(math.pi) * np.exp(-(_nearest_zero(a) ** 2)) * a.error
    return host.step(maths.erf(a.value), 0.0, change, 10 * host.model.unit)


def _composed(name: str, composition: Any, exact: Any = None) -> None:
    """Bound a function as the usual way to build it; `exact` gives the value where that way would cancel."""

    @rule(name)
    def apply(host: Tracked, a: Tracked) -> Tracked:
        built = composition(a)
        return built if exact is None else Tracked(exact(a.value), host.model, absolute=built.error)


_composed("positive", lambda a: a.copy())
_composed("exp2", lambda a: np.exp(a * math.log(2)), np.exp2)
_composed("log2", lambda a: np.log(a) / math.log(2), np.log2)
_composed("log10", lambda a: np.log(a) / math.log(10), np.log10)
_composed("erfc", lambda a: 1 - maths.erf(a))
_composed("expit", lambda a: 1 / (1 + np.exp(-np.maximum(a, -700))))

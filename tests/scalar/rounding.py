"""Rounding of one number, a scalar that rounds after each operation, and the way in and out of arrays."""

import math

import numpy as np

# Significant bits, then the exponents of the smallest and the largest normal binade.
FORMATS = {"float16": (11, -14, 15), "bfloat16": (8, -126, 127), "float32": (24, -126, 127)}
CHIP_OVERFLOW = {"ascend910b": "inf", "ascend310p": "saturate", "ascend950": "inf"}


def require(value, *choices):
    """Refuse a misspelt option, which would otherwise quietly select some other branch."""
    if value not in choices:
        raise ValueError(f"{value!r} is not one of {choices}")


def round_to(value, dtype, rounding="nearest", overflow="inf"):
    """Round a float64 to `dtype` in one step. Saturation leaves float32 alone."""
    require(rounding, "nearest", "truncate")
    require(overflow, "inf", "saturate")
    bits, lowest, highest = FORMATS[dtype]
    largest = math.ldexp(2**bits - 1, highest - bits + 1)
    saturate = overflow == "saturate" and dtype != "float32"
    value = float(value)
    if math.isnan(value):
        return 0.0 if saturate else math.nan
    if math.isinf(value):
        return math.copysign(largest, value) if saturate else value

    # The magnitude is exactly significand * 2**(exponent - 53), and the result is a multiple of 2**step.
    fraction, exponent = math.frexp(abs(value))
    significand = int(math.ldexp(fraction, 53))
    step = max(exponent - 1, lowest) - (bits - 1)
    unit = 1 << (step - (exponent - 53))
    steps, remainder = divmod(significand, unit)
    if rounding == "nearest" and (2 * remainder > unit or (2 * remainder == unit and steps % 2 == 1)):
        steps += 1

    if steps.bit_length() + step > highest + 1:
        return math.copysign(largest if saturate or rounding == "truncate" else math.inf, value)
    return math.copysign(math.ldexp(steps, step), value)


class Scalar:
    """An IEEE number of one dtype. A plain Python operand is rounded to that dtype before it is used.

    Operations run in float64 and are then rounded. For + - * / and sqrt that equals a single rounding,
    because 53 bits are more than twice 24, plus 2.
    """

    def __init__(self, value, dtype="float32"):
        self.value = round_to(value, dtype)
        self.dtype = dtype

    def __float__(self):
        return self.value

    def __add__(self, other):
        return self._result(self.value + self._operand(other))

    def __sub__(self, other):
        return self._result(self.value - self._operand(other))

    def __mul__(self, other):
        return self._result(self.value * self._operand(other))

    def __truediv__(self, other):
        divisor = self._operand(other)
        if divisor == 0:
            # Python raises here. A product with the matching infinity has the IEEE sign, and NaN for 0/0.
            return self._result(self.value * math.copysign(math.inf, divisor))
        return self._result(self.value / divisor)

    def __rtruediv__(self, other):
        return self._result(other) / self

    def sqrt(self):
        return self._result(math.nan if self.value < 0 else math.sqrt(self.value))

    def exp(self):
        try:
            return self._result(math.exp(self.value))
        except OverflowError:
            return self._result(math.inf)

    def ln(self):
        if self.value == 0:
            return self._result(-math.inf)
        return self._result(math.nan if self.value < 0 else math.log(self.value))

    def clamp(self, limit):
        """Limit the magnitude; NaN passes through."""
        if abs(self.value) > self._operand(limit):
            return self._result(math.copysign(limit, self.value))
        return self

    def _operand(self, other):
        return round_to(other, self.dtype)

    def _result(self, value):
        return Scalar(value, self.dtype)


def load_row(values, dtype="float32", rounding="nearest"):
    return [Scalar(round_to(value, dtype, rounding), dtype) for value in values]


def store_row(values, dtype, rounding="nearest", overflow="inf"):
    return np.array([round_to(value, dtype, rounding, overflow) for value in values], dtype=np.float32)


def store_rows(rows, dtype, rounding="nearest", overflow="inf"):
    return np.array([store_row(row, dtype, rounding, overflow) for row in rows], dtype=np.float32)

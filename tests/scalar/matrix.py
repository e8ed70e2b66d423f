"""One dot product on an NVIDIA matrix unit, in exact fractions."""

import math
from fractions import Fraction


def _exponent(value, least):
    return max(math.frexp(value)[1] - 1, least)


def _truncated(value, exponent):
    return math.trunc(value / Fraction(2) ** exponent) * Fraction(2) ** exponent


def dot(a, b, total, *, length, aligned_bits, least_exponent, result_bits=23):
    for start in range(0, len(a), length):
        pairs = [(float(x), float(y)) for x, y in zip(a[start : start + length], b[start:], strict=False) if x and y]
        exponents = [_exponent(x, least_exponent) + _exponent(y, least_exponent) for x, y in pairs]
        top = max([*exponents, _exponent(total, -126) if total else -300])
        terms = [Fraction(total), *(Fraction(x) * Fraction(y) for x, y in pairs)]
        exact = sum(_truncated(term, top - aligned_bits) for term in terms)
        total = float(_truncated(exact, _exponent(exact, -126) - result_bits))
    return total

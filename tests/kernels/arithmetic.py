"""Casts and elementary functions: what differs between one chip's arithmetic and another's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

F32 = np.float32

# Hardware overflows silently, and so must a kernel under `-W error`.
quietly = np.errstate(all="ignore")


def widen(values):
    return np.array(values, dtype=F32, order="C")


def nearest(values, dtype):
    return np.asarray(values).astype(dtype, order="C")


def toward_zero(values, dtype):
    rounded = nearest(values, dtype)
    # Floats are sign and magnitude, so one less in the bits is one step toward zero.
    bits = rounded.view(f"u{rounded.itemsize}")
    bits -= np.abs(widen(rounded)) > np.abs(values)
    return rounded


def through(values, dtype):
    """Float32 values after a stay in `dtype`."""
    return widen(nearest(values, dtype))


def flush(values):
    values = widen(values)
    return np.where(np.abs(values) < np.finfo(F32).tiny, values * F32(0), values)


def keep_bits(bits):
    """A rounding to `bits` bits after the leading one, with the exponent range of float32."""

    def rounding(values):
        fraction, exponent = np.frexp(values)
        return widen(np.ldexp(np.rint(fraction * 2 ** (bits + 1)), exponent - bits - 1))

    return rounding


def within_ulps(ulps):
    """A rounding that errs by up to `ulps`. As in hardware, it is repeatable and keeps exact results."""

    def rounding(exact):
        rounded = widen(exact)
        scrambled = rounded.view(np.uint32) * np.uint32(0x9E3779B1)
        noise = (scrambled / 2**31 - 1) * (ulps - 0.5) * np.spacing(np.abs(rounded))
        disturbed = np.isfinite(noise) & (rounded != exact) & (np.abs(rounded) >= np.finfo(F32).tiny)
        return widen(np.where(disturbed, exact + noise, exact))

    return rounding


EXACT_FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "divide": np.divide,
}


def instruction(name, rounding=widen):
    # Going through float64 keeps the result independent of the host's float32 vector library.
    exact = EXACT_FUNCTIONS[name]
    return lambda *operands: rounding(exact(*(np.asarray(value, np.float64) for value in operands)))


@dataclass(frozen=True)
class Chip:
    """Loads, stores and elementary functions. Adding and multiplying are IEEE float32 on every chip."""

    exp: Callable
    exp2: Callable
    log: Callable
    sqrt: Callable
    rsqrt: Callable
    divide: Callable
    load: Callable = widen
    store: Callable = nearest

    def store_all(self, dtype, **outputs):
        return {name: self.store(values, dtype) for name, values in outputs.items()}


def chip_with(rounding, **transfers):
    return Chip(**{name: instruction(name, rounding) for name in EXACT_FUNCTIONS}, **transfers)


IEEE = chip_with(widen)
ONE_ULP = chip_with(within_ulps(1))
TWO_ULP = chip_with(within_ulps(2))
FLUSHING = chip_with(flush, load=flush, store=lambda values, dtype: nearest(flush(values), dtype))
TRUNCATING = replace(IEEE, store=toward_zero)


def coarse(name, bits):
    """A chip on which one function is a table look-up that was never refined."""
    return replace(IEEE, **{name: instruction(name, keep_bits(bits))})


def narrow_loads(dtype):
    return replace(IEEE, load=lambda values: through(values, dtype))


def by_division(values, denominator, chip):
    return chip.divide(values, denominator)


def by_reciprocal(values, denominator, chip):
    return values * chip.divide(1, denominator)

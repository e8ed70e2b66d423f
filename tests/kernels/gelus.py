"""Forms of GELU, and the two GeGLU kernels.

A curve maps (z, chip) to a distribution function and its slope: gelu = z * cdf, and gelu' = cdf + z * slope.
"""

import math

import numpy as np

from .arithmetic import F32, IEEE, quietly, through, widen

CUBIC = 0.044715
SCALE = F32(math.sqrt(2 / math.pi))
SQRT_HALF = F32(math.sqrt(0.5))
PEAK_DENSITY = F32(1 / math.sqrt(2 * math.pi))

# Every curve is flat in float32 well before this, and clamping keeps z^3 from overflowing.
FLAT_BEYOND = F32(20)


def inner(z, cubic=CUBIC):
    """The argument of tanh, and its derivative."""
    return SCALE * (z + F32(cubic) * z * z * z), SCALE * (1 + F32(3 * cubic) * z * z)


def from_tanh(tanh, rate):
    return F32(0.5) * (1 + tanh), F32(0.5) * (1 - tanh * tanh) * rate


def textbook_tanh(z, chip, cubic=CUBIC):
    u, rate = inner(z, cubic)
    return from_tanh(widen(np.tanh(u.astype(np.float64))), rate)


def tanh_by_exp(z, chip):
    u, rate = inner(z)
    # If exp overflows the quotient is 0, which is the right limit.
    return from_tanh(1 - chip.divide(2, chip.exp(2 * u) + 1), rate)


def sigmoid(z, chip):
    u, rate = inner(z)
    cdf = chip.divide(1, 1 + chip.exp(-2 * u))
    return cdf, 2 * rate * cdf * (1 - cdf)


def two_sided_sigmoid(z, chip):
    """Exponentiates only negative numbers, and keeps relative accuracy in both tails."""
    u, rate = inner(z)
    small = chip.exp2(np.abs(u) * F32(-2 / math.log(2)))
    upper = chip.divide(1, 1 + small)
    lower = small * upper
    return np.where(u < 0, lower, upper), 2 * rate * lower * upper


def elementwise(function, values):
    # NumPy has no erf.
    return np.fromiter(map(function, values.ravel().tolist()), F32, values.size).reshape(values.shape)


def density(z, chip):
    return PEAK_DENSITY * chip.exp(F32(-0.5) * z * z)


def textbook_erf(z, chip):
    return F32(0.5) * (1 + elementwise(math.erf, z * SQRT_HALF)), density(z, chip)


def erfc(z, chip):
    return F32(0.5) * elementwise(math.erfc, -z * SQRT_HALF), density(z, chip)


def polynomial_erf(z, chip):
    """Abramowitz and Stegun 7.1.26, as in CPU vector libraries: 1.5e-7 absolute, before rounding."""
    a = np.abs(z) * SQRT_HALF
    t = chip.divide(1, 1 + F32(0.3275911) * a)
    series = F32(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + F32(coefficient)) * t
    return F32(0.5) * (1 + np.copysign(1 - series * chip.exp(-a * a), z)), density(z, chip)


def from_dim_on(shape, dim):
    """How many elements of one half lie together in memory, given the shape of a half."""
    return math.prod(shape[dim:])


def split(x, dim, activate_left, run_length):
    """The linear value and the gate."""
    shape = list(x.shape)
    shape[dim] //= 2
    runs = x.reshape(-1, 2, run_length(shape, dim))
    first, second = runs[:, 0].reshape(shape), runs[:, 1].reshape(shape)
    return (second, first) if activate_left else (first, second)


def geglu(tanh=textbook_tanh, erf=textbook_erf, chip=IEEE, round_gelu=False, run_length=from_dim_on):
    @quietly
    def kernel(*, x, dim=-1, approximate="tanh", activate_left=False):
        w, z = split(chip.load(x), dim, activate_left, run_length)
        cdf, _ = {"tanh": tanh, "erf": erf}[approximate](np.clip(z, -FLAT_BEYOND, FLAT_BEYOND), chip)
        gelu = through(z * cdf, x.dtype) if round_gelu else z * cdf
        return chip.store_all(x.dtype, y=w * gelu, gelu=gelu)

    return kernel


def geglu_grad(tanh=textbook_tanh, erf=textbook_erf, chip=IEEE, round_product=False, run_length=from_dim_on):
    @quietly
    def kernel(*, dy, x, gelu, dim=-1, approximate="tanh", activate_left=False):
        w, z = split(chip.load(x), dim, activate_left, run_length)
        z = np.clip(z, -FLAT_BEYOND, FLAT_BEYOND)
        cdf, slope = {"tanh": tanh, "erf": erf}[approximate](z, chip)
        upstream = chip.load(dy)
        product = through(w * upstream, dy.dtype) if round_product else w * upstream
        dw, dz = upstream * chip.load(gelu), product * (cdf + z * slope)
        halves = (dz, dw) if activate_left else (dw, dz)
        runs = [half.reshape(-1, run_length(dy.shape, dim)) for half in halves]
        return chip.store_all(dy.dtype, dx=np.stack(runs, axis=1).reshape(x.shape))

    return kernel


# Mistakes


def unguarded_tanh(z, chip):
    u, rate = inner(z)
    grown = chip.exp(2 * u)
    return from_tanh(chip.divide(grown - 1, grown + 1), rate)


def unguarded_sinh_over_cosh(z, chip):
    u, rate = inner(z)
    up, down = chip.exp(u), chip.exp(-u)
    return from_tanh(chip.divide(up - down, up + down), rate)


def without_slope(curve):
    return lambda z, chip: (curve(z, chip)[0], F32(0))


def without_cubic_rate(z, chip):
    return from_tanh(np.tanh(inner(z)[0]), SCALE)


def quick_gelu(z, chip):
    cdf = chip.divide(1, 1 + chip.exp(F32(-1.702) * z))
    return cdf, F32(1.702) * cdf * (1 - cdf)


def mistyped_cubic(z, chip):
    return textbook_tanh(z, chip, cubic=0.04715)

"""Ascend's GeGluGradV2."""

from .rounding import CHIP_OVERFLOW, Scalar, load_row, require, round_to, store_rows

ERF_NUMERATOR = [0.053443748819, 7.5517016694, 101.62808918, 1393.8061484, 5063.7915060, 29639.384698]
ERF_DENOMINATOR = [1, 31.212858877, 398.56963806, 3023.1248150, 13243.365831, 26267.224157]


def geglu_grad(dy, x, gelu, *, dtype, chip, approximate="tanh", activate_left=False):
    overflow = CHIP_OVERFLOW[chip]
    derivative = choose_derivative(chip, approximate)
    length = len(dy[0])
    linear_start, gate_start = (length, 0) if activate_left else (0, length)

    dx = []
    for row in range(len(dy)):
        out = [None] * (2 * length)
        for i in range(length):
            gradient = Scalar(dy[row][i])
            # Products of two halves are exact in float32, so one cast makes each a half multiply.
            dw = Scalar(gelu[row][i]) * gradient
            m = Scalar(x[row][linear_start + i]) * gradient
            if dtype == "float16":
                m = Scalar(round_to(m, dtype, overflow=overflow))
            out[linear_start + i] = dw
            out[gate_start + i] = m * derivative(Scalar(x[row][gate_start + i]))
        dx.append(out)
    dx = store_rows(dx, dtype, overflow=overflow)

    row_bytes = length * (4 if dtype == "float32" else 2)
    if chip == "ascend310p" and row_bytes % 32 != 0:
        # The finished values are added to zeroed memory, so one that underflowed to -0 loses its sign too.
        dx = store_rows([[value + 0 for value in load_row(row)] for row in dx], dtype)
    return {"dx": dx}


def choose_derivative(chip, approximate):
    if chip == "ascend310p":
        require(approximate, "tanh")
        return clamped_tanh_derivative
    require(approximate, "tanh", "erf")
    return erf_derivative if approximate == "erf" else sigmoid_derivative


def clamped_tanh_derivative(z):
    u = (((((z * z) * z) * 0.044715) + z) * 0.7978846).clamp(8.8)
    e = (u * 2).exp()
    t = (e - 1) / (e + 1)
    p = (((t * t) * -1) + 1) * z
    q = ((z * z) * 0.0535161122) + 0.3989422804
    return (p * q) + ((t + 1) * 0.5)


def sigmoid_derivative(z):
    a1, a2, a3 = -0.07135481627260025, -1.5957691216057308, -0.21406444881780075
    y = z * z
    s = 1 / ((((y * a1) + a2) * z).exp() + 1)
    h = (y * a3) + a2
    return ((((s - 1) * z) * h) + 1) * s


def erf_derivative(z):
    b = (z * 0.70710678118).clamp(3.92)
    y = b * b
    cdf = (((horner(ERF_NUMERATOR, y) * b) / horner(ERF_DENOMINATOR, y)) * 0.5) + 0.5
    pdf = ((z * z) * -0.5).exp() * 0.3989422804
    return cdf + (pdf * z)


def horner(coefficients, y):
    total = Scalar(coefficients[0])
    for coefficient in coefficients[1:]:
        total = (total * y) + coefficient
    return total

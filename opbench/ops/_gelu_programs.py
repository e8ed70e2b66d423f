"""GELU and its derivative as the Ascend chips evaluate them, one rounded instruction at a time."""

from opbench.arrays.formats import Array
from opbench.sim.arithmetic import Arithmetic

_A1, _A2, _A3 = -0.07135481627260025, -1.5957691216057308, -0.21406444881780075
_INV_ROOT_2_PI = 0.3989422804
_ERF_TOP = (0.053443748819, 7.5517016694, 101.62808918, 1393.8061484, 5063.7915060, 29639.384698)
_ERF_BOTTOM = (1.0, 31.212858877, 398.56963806, 3023.1248150, 13243.365831, 26267.224157)


def _horner(m: Arithmetic, coefficients: tuple[float, ...], y: Array) -> Array:
    total = m.add(m.mul(y, coefficients[0]), coefficients[1])
    for coefficient in coefficients[2:]:
        total = m.add(m.mul(total, y), coefficient)
    return total


def _sigmoid_cdf(m: Arithmetic, z: Array) -> Array:
    return m.div(1, m.add(m.exp(m.mul(m.add(m.mul(m.mul(z, z), _A1), _A2), z)), 1))


def _erf_cdf(m: Arithmetic, z: Array) -> Array:
    b = m.clamp(m.mul(z, 0.70710678118), 3.92)
    y = m.mul(b, b)
    return m.add(m.mul(m.div(m.mul(_horner(m, _ERF_TOP, y), b), _horner(m, _ERF_BOTTOM, y)), 0.5), 0.5)


def gelu_sigmoid(m: Arithmetic, z: Array) -> Array:
    return m.mul(z, _sigmoid_cdf(m, z))


def gelu_erf(m: Arithmetic, z: Array) -> Array:
    return m.mul(z, _erf_cdf(m, z))


def slope_clamped(m: Arithmetic, z: Array) -> Array:
    """The 310P's tanh form."""
    u = m.mul(m.add(m.mul(m.mul(m.mul(z, z), z), 0.044715), z), 0.7978846)
    e = m.exp(m.mul(m.clamp(u, 8.8), 2))
    t = m.div(m.sub(e, 1), m.add(e, 1))
    p = m.mul(m.add(m.mul(m.mul(t, t), -1), 1), z)
    q = m.add(m.mul(m.mul(z, z), 0.0535161122), _INV_ROOT_2_PI)
    return m.add(m.mul(p, q), m.mul(m.add(t, 1), 0.5))


def slope_sigmoid(m: Arithmetic, z: Array) -> Array:
    """The tanh form on the later chips."""
    s = _sigmoid_cdf(m, z)
    h = m.add(m.mul(m.mul(z, z), _A3), _A2)
    return m.mul(m.add(m.mul(m.mul(m.sub(s, 1), z), h), 1), s)


def slope_erf(m: Arithmetic, z: Array) -> Array:
    density = m.mul(m.exp(m.mul(m.mul(z, z), -0.5)), _INV_ROOT_2_PI)
    return m.add(_erf_cdf(m, z), m.mul(density, z))

"""The check that people write by hand in NumPy: python numpy_script.py OP 8x512x4096

Seeded normal inputs, a float64 reference, a float32 kernel and assert_allclose.
"""

import sys

import numpy as np


def layernorm(x, gamma, beta):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return [(x - mean) / np.sqrt(variance + 1e-5) * gamma + beta]


def layernorm_grad(dy, x, variance, mean, gamma):
    inv_std = 1 / np.sqrt(variance + 1e-5)
    normalised, scaled = (x - mean) * inv_std, dy * gamma
    slope = (scaled * normalised).mean(-1, keepdims=True)
    return [(scaled - scaled.mean(-1, keepdims=True) - normalised * slope) * inv_std, normalised]


def layernorm_grad_beta(dy, res_for_gamma):
    return [(dy * res_for_gamma).sum((0, 1)), dy.sum((0, 1))]


def cumsum(x):
    return [np.cumsum(x, -1)]


def geglu_grad(dy, x, gelu):
    value, gate = np.split(x, 2, -1)
    square = gate * gate
    t = np.tanh(0.7978845608028654 * gate * (1 + 0.044715 * square))
    slope = 0.5 * (1 + t) + gate * (1 - t * t) * (0.3989422804014327 + 0.05351611220945018 * square)
    return [np.concatenate([gelu * dy, value * dy * slope], -1)]


def make_inputs(op, shape):
    rng = np.random.default_rng(0)

    def normal(*sizes):
        return rng.standard_normal(sizes, dtype=np.float32).astype(np.float16)

    if op == "layernorm":
        return normal(*shape), normal(shape[-1]), normal(shape[-1])
    if op == "layernorm_grad":
        x = normal(*shape)
        wide = x.astype(np.float32)
        statistics = (each.astype(np.float16) for each in (wide.var(-1, keepdims=True), wide.mean(-1, keepdims=True)))
        return normal(*shape), x, *statistics, normal(shape[-1])
    if op == "geglu_grad":
        x = normal(*shape[:-1], 2 * shape[-1])
        gate = x[..., shape[-1] :].astype(np.float32)
        gelu = 0.5 * gate * (1 + np.tanh(0.7978845608028654 * gate * (1 + 0.044715 * gate * gate)))
        return normal(*shape), x, gelu.astype(np.float16)
    return [normal(*shape) for _ in range(2 if op == "layernorm_grad_beta" else 1)]


if __name__ == "__main__":
    inputs = make_inputs(sys.argv[1], [int(size) for size in sys.argv[2].split("x")])
    formula = globals()[sys.argv[1]]
    expected = formula(*(each.astype(np.float64) for each in inputs))
    actual = [each.astype(np.float16) for each in formula(*(each.astype(np.float32) for each in inputs))]
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-2, atol=1e-2)

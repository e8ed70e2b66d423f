"""Kernels for the elementwise operators of formulas.py, and for linear_gelu."""

import math

import numpy as np

from tests.kernels.instructions import F32, LOG2E, chop, dot, erf, half, load, narrow, store, tiles, whole
from tests.kernels.kernel import FINE, HALVES, SINGLE, broken, sound


def swiglu(form="divide", bug=None):
    def kernel(x, alpha=1.0):
        gate, up = np.split(*load(x), 2, axis=-1)
        if bug == "gate-second":
            gate, up = up, gate
        if bug == "interleaved":
            gate, up = load(x[..., ::2], x[..., 1::2])
        if bug == "gate-clamped":
            gate = np.minimum(gate, 7)
        z = gate * {"alpha-ignored": 1.0, "alpha-1.7": round(alpha, 1)}.get(bug, alpha)
        if bug == "exp-over-exp":
            silu = gate * (np.exp(z) / (1 + np.exp(z)))
        elif bug == "fast-tanh":
            silu = gate * (0.5 + 0.5 * chop(np.tanh(0.5 * z)))
        elif form == "exp2":
            silu = gate * (1 / (1 + np.exp2(z * -LOG2E)))
        elif form == "tanh":
            silu = gate * (0.5 + 0.5 * np.tanh(0.5 * z))
        elif form == "two-sided":
            e = np.exp(-np.abs(z))
            silu = gate * (np.where(z < 0, e, 1) / (1 + e))
        elif bug == "sigmoid-16":
            silu = gate * narrow(1 / (1 + np.exp(-z)), x.dtype)
        else:
            silu = (1 if bug == "plain-glu" else gate) / (1 + np.exp(-z))
        y = narrow(silu, x.dtype, bug == "silu-16") * up
        if bug == "last-columns":
            y[..., whole(y.shape[-1], 64) :] = 0
        return store(x.dtype, bug == "truncated", y=y)

    return kernel


def rope(form="power", bug=None):
    def kernel(x, positions, base=10000.0):
        d = x.shape[-1]
        (v,) = load(x)
        at = np.arange(len(x)) if bug == "positions-ignored" else positions + (bug == "positions-from-1")
        at = at.astype(F32)[:, None, None]
        base = 10000.0 if bug == "base-ignored" else base
        exponent = np.arange(0, d, 2) / (d - 2 if bug == "exponent-over-d-2" else d)
        if form == "table":  # built on the host in float64
            cos, sin = load(np.cos(at * base**-exponent), np.sin(at * base**-exponent))
        else:
            (frequency,) = load(base**-exponent)
            angle = at / (base**exponent).astype(F32) if form == "divide" else at * frequency
            if bug == "frequencies-16":
                angle = at * narrow(frequency, x.dtype)
            angle = narrow(angle, x.dtype, bug == "angle-16")
            cos, sin = (narrow(f(angle), x.dtype, bug == "table-16") for f in (np.cos, np.sin))
        first, second = slice(d // 2), slice(d // 2, d)
        if bug == "interleaved":
            first, second = slice(0, d, 2), slice(1, d, 2)
        if bug == "halves-exchanged":
            first, second = second, first
        a, b, y = v[..., first], v[..., second], np.empty_like(v)
        if form == "complex":
            z = (a + 1j * b) * (cos + 1j * sin)
            y[..., first], y[..., second] = z.real, z.imag
        else:
            y[..., first] = a * cos - b * sin
            y[..., second] = b * cos + (0 if bug == "no-second-sine" else a * sin)
        if bug == "last-tokens":
            y[whole(len(y), 16) :] = 0
        return store(x.dtype, bug == "truncated", y=y)

    return kernel


def adamw(form="textbook", bug=None):
    """Scalars such as 1 - beta2 come from the host, worked out in float64, except in the form "device"."""

    def kernel(p, g, m, v, lr=1e-3, beta1=0.9, beta2=0.999, epsilon=1e-8, weight_decay=0.01, step=1):
        dtype, old = p.dtype, load(p, m, v)
        p, g, m, v = load(p, g, m, v)
        if form == "device":
            beta1, beta2 = np.float32(beta1), np.float32(beta2)
        if bug == "coupled-decay":
            g = g + weight_decay * p
        decay = 0 if bug in ("coupled-decay", "no-decay") else weight_decay
        eps = 0 if bug == "no-epsilon" else epsilon
        step = step + (bug == "step-ahead")
        c1, c2 = 1 - beta1**step, 1 - beta2**step
        m = m + (1 - beta1) * (g - m) if form == "lerp" else beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        m = narrow(m, dtype, bug == "moment-reloaded")
        if bug == "epsilon-inside-root":
            root = np.sqrt(v / c2 + eps)
        elif bug == "fast-root":
            root = v / c2 * chop(1 / np.sqrt(np.maximum(v / c2, 1e-37)), 9) + eps
        else:
            root = np.sqrt(v / c2) + eps
        if form == "lerp":  # PyTorch's order
            p = p * (1 - lr * decay) - lr / c1 * (m / (np.sqrt(v) / math.sqrt(c2) + eps))
        elif form == "folded":  # both corrections in the step size
            p = p - lr * decay * p - lr * math.sqrt(c2) / c1 * m * (1 / (np.sqrt(v) + eps * math.sqrt(c2)))
        else:
            p = p - lr * (m / c1 / root + decay * p)
        if bug == "last-elements":
            for new, before in zip((p, m, v), old, strict=True):
                new.flat[whole(p.size, 256) :] = before.flat[whole(p.size, 256) :]
        if bug == "moments-exchanged":
            m, v = v, m
        return store(dtype, bug == "truncated", p_new=p, m_new=m, v_new=v)

    return kernel


def linear_gelu(tile=32, splits=1, bias_first=False, bug=None):
    def kernel(x, w, bias):
        a, b, shift = load(x, w.T, bias)
        if bug == "tf32":
            a, b = chop(a), chop(b)
        if bug == "w-not-transposed":
            b = b.T.reshape(b.shape)
        k = whole(len(b), tile) if bug == "last-k" else len(b)
        accumulator = half(x.dtype) if bug == "accumulator-16" else F32
        z = np.zeros((len(x), len(w)), F32) + (shift if bias_first else 0)
        for part in tiles(k, math.ceil(len(b) / splits)):
            z = dot(a[:, part], b[part], tile, z, accumulator) if splits == 1 else z + dot(a[:, part], b[part], tile)
        if not bias_first and bug not in ("no-bias", "bias-after-gelu"):
            z = z + shift
        z = narrow(z, x.dtype, bug == "preactivation-16")
        if bug == "tanh-form":
            y = 0.5 * z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z * z * z)))
        else:
            y = z * (0.5 + 0.5 * erf(z * (0.707 if bug == "root-half-0.707" else math.sqrt(0.5))))
        if bug == "bias-after-gelu":
            y = y + shift
        return store(x.dtype, bug == "truncated", y=y * 0 if bug == "unwritten" else y)

    return kernel


SOUND = [
    *(sound(swiglu, form, form=form) for form in ("divide", "exp2", "two-sided", "tanh")),
    *(sound(rope, form, form=form) for form in ("power", "divide", "table", "complex")),
    *(sound(adamw, form, form=form) for form in ("textbook", "lerp", "folded", "device")),
    sound(linear_gelu, "tile-32"),
    sound(linear_gelu, "in-order", tile=1),
    sound(linear_gelu, "bias-first", tile=16, bias_first=True),
    sound(linear_gelu, "split-k", tile=64, splits=4),
]
FAULTY = [
    broken(swiglu, "gate-second", "halves-swapped"),
    broken(swiglu, "alpha-1.7", "wrong-constant"),
    broken(swiglu, "exp-over-exp", "exp-overflow"),
    broken(swiglu, "fast-tanh", "approximate-function"),
    broken(swiglu, "plain-glu", "term-missing"),
    broken(swiglu, "silu-16", "narrow-intermediate"),
    broken(swiglu, "sigmoid-16", "narrow-intermediate"),
    broken(swiglu, "last-columns", "tail-dropped"),
    broken(swiglu, "alpha-ignored", "wrong-constant"),
    broken(swiglu, "truncated", "truncating-cast", HALVES),
    broken(rope, "base-ignored", "wrong-constant"),
    broken(rope, "exponent-over-d-2", "wrong-constant"),
    broken(rope, "frequencies-16", "narrow-intermediate"),
    broken(rope, "angle-16", "narrow-intermediate"),
    broken(rope, "table-16", "narrow-intermediate"),
    broken(rope, "halves-exchanged", "halves-swapped"),
    broken(rope, "no-second-sine", "term-missing"),
    broken(rope, "last-tokens", "tail-dropped"),
    broken(rope, "truncated", "truncating-cast", HALVES),
    broken(adamw, "no-decay", "term-missing"),
    broken(adamw, "no-epsilon", "eps-dropped"),
    broken(adamw, "epsilon-inside-root", "eps-outside-root"),
    broken(adamw, "step-ahead", "wrong-constant"),
    broken(adamw, "moment-reloaded", "narrow-intermediate"),
    broken(adamw, "fast-root", "approximate-function"),
    broken(adamw, "last-elements", "tail-dropped"),
    broken(adamw, "moments-exchanged", "outputs-swapped"),
    broken(adamw, "truncated", "truncating-cast", HALVES),
    broken(linear_gelu, "tf32", "narrow-operands", SINGLE),
    broken(linear_gelu, "accumulator-16", "narrow-accumulator"),
    broken(linear_gelu, "last-k", "tail-dropped"),
    broken(linear_gelu, "no-bias", "term-missing"),
    broken(linear_gelu, "preactivation-16", "narrow-intermediate"),
    broken(linear_gelu, "tanh-form", "wrong-gelu"),
    broken(linear_gelu, "root-half-0.707", "wrong-constant", FINE),
    broken(linear_gelu, "truncated", "truncating-cast", HALVES),
    broken(linear_gelu, "unwritten", "zeros"),
]
UNLISTED = [
    broken(swiglu, "interleaved"),
    broken(swiglu, "gate-clamped"),
    broken(rope, "interleaved"),
    broken(rope, "positions-ignored"),
    broken(rope, "positions-from-1"),
    broken(adamw, "coupled-decay"),
    broken(linear_gelu, "w-not-transposed"),
    broken(linear_gelu, "bias-after-gelu"),
]

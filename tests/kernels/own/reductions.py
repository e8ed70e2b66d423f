"""Kernels for the operators of formulas.py that reduce or scan."""

import numpy as np

from tests.kernels.instructions import (
    F32,
    LOG2E,
    blocks,
    chop,
    half,
    load,
    narrow,
    pad,
    store,
    through,
    tiles,
    total,
    unblock,
    whole,
)
from tests.kernels.kernel import FINE, HALVES, SINGLE, broken, sound


def _inverse_root(variance, epsilon, bug):
    if bug == "epsilon-outside":
        return 1 / (np.sqrt(variance) + epsilon)
    if bug == "epsilon-as-floor":
        return 1 / np.sqrt(np.maximum(variance, epsilon))
    inverse = 1 / np.sqrt(variance + (0 if bug == "no-epsilon" else epsilon))
    return chop(inverse, 9) if bug == "fast-rsqrt" else inverse


def add_rmsnorm(lanes=32, reload=True, divide=False, bug=None):
    """With `reload` the stored residual is normalised, and without it the float32 sum."""

    def kernel(x, residual, w, epsilon=1e-6):
        v, r, weight = load(x, residual, w)
        h = through(v + r, x.dtype) if reload else v + r
        n = h.shape[-1]
        squares = np.square(v if bug == "statistics-of-x" else h)
        if bug == "squares-16":
            squares = through(squares, np.float16)
        if bug == "last-columns":
            squares = squares[..., : whole(n, 64)]
        count = n + -n % 64 if bug == "padded-count" else n
        mean = total(squares, lanes, half(x.dtype) if bug == "accumulator-16" else F32) / count
        if divide:
            y = h * weight / np.sqrt(mean + epsilon)
        else:
            y = narrow(h * _inverse_root(mean, epsilon, bug), x.dtype, bug == "normalised-16") * weight
        return store(x.dtype, y=y, h=h)

    return kernel


def masked_softmax(lanes=32, tile=None, base2=False, bug=None):
    """With a `tile` the maximum and the sum are found online."""

    def kernel(x, lengths, scale=1.0):
        exp = np.exp2 if base2 else np.exp
        s = load(x)[0] * (scale * (LOG2E if base2 else 1) * (1.004 if bug == "scale-off" else 1))
        n = s.shape[-1]
        keep = np.arange(n) < lengths[:, None] + (bug == "one-more-key")
        s = np.where(keep, s, F32(-100 if bug == "mask-is-minus-100" else -np.inf))
        top = s.max(axis=-1, keepdims=True)
        if bug in ("no-maximum", "maximum-from-0"):
            top = np.zeros_like(top) if bug == "no-maximum" else np.maximum(top, 0)
        if tile:
            top, norm = s[:, :1], F32(0)
            for j in tiles(n, tile):
                last, top = top, np.maximum(top, s[:, j].max(axis=-1, keepdims=True))
                norm = norm * (1 if bug == "no-rescale" else exp(last - top)) + total(exp(s[:, j] - top))
        else:
            counted = pad(s, 64) if bug == "zero-padding" else s[:, : whole(n, 64) if bug == "last-columns" else n]
            norm = total(exp(counted - top), lanes, half(x.dtype) if bug == "accumulator-16" else F32)
        e = narrow(exp(s - top), x.dtype, bug == "exponentials-16")
        inverse = chop(1 / norm, 9) if bug == "fast-reciprocal" else 1 / norm
        return store(x.dtype, bug == "truncated", y=e / norm if tile else e * inverse)

    return kernel


def _doubling_scan(x):
    """Hillis and Steele's scan, as a warp does it."""
    x, step = x.copy(), 1
    while step < x.shape[-1]:
        x[..., step:] = x[..., step:] + x[..., :-step]
        step *= 2
    return x


def log_decay(tile=64, doubling=False, scale_first=False, bug=None):
    def kernel(x, tau=16.0):
        (v,) = load(x)
        n, tau = v.shape[-1], 16.0 if bug == "tau-ignored" else tau
        gate = -np.log1p(np.exp(-v)) if bug == "unguarded-exp" else np.minimum(v, 0) - np.log1p(np.exp(-np.abs(v)))
        if bug == "gate-clamped":
            gate = np.maximum(gate, -20)
        gate = narrow(gate * (1 / tau) if scale_first else gate, x.dtype, bug == "gate-16")
        if bug == "accumulator-16":
            y = np.cumsum(gate.astype(half(x.dtype)), axis=-1, dtype=half(x.dtype)).astype(F32)
        else:
            y = _doubling_scan(blocks(gate, tile)) if doubling else np.cumsum(blocks(gate, tile), axis=-1)
            for i in range(1, 1 if bug == "no-carry" else y.shape[-2]):
                y[..., i, :] += narrow(y[..., i - 1, -1:], x.dtype, bug == "carry-16")
            y = unblock(y, n)
        if bug == "exclusive":
            y = np.concatenate([np.zeros_like(y[..., :1]), y[..., :-1]], axis=-1)
        if bug == "last-columns":
            y[..., whole(n, tile) :] = 0
        if bug == "base-2":
            y = y * LOG2E
        if bug == "reversed":
            y = y[..., -1:] - y + gate
        return store(x.dtype, bug == "truncated", y=y if scale_first else y / tau)

    return kernel


def _welford(v, tile):
    """Chan's merge of each tile's mean and sum of squares."""
    mean = squares = F32(0)
    for j in tiles(v.shape[-1], tile):
        size = j.stop - j.start
        local = total(v[:, j]) / size
        delta = local - mean
        mean = mean + delta * (size / j.stop)
        squares = squares + total(np.square(v[:, j] - local)) + delta * delta * (j.start * size / j.stop)
    return mean, squares / v.shape[-1]


def batchnorm(lanes=8, welford=None, bug=None):
    def kernel(x, gamma, beta, epsilon=1e-5):
        v, scale, shift = load(x.T, gamma[:, None], beta[:, None])
        n = len(x)
        seen = pad(v, 32) if bug == "zero-padding" else v[:, : whole(n, 32) if bug == "last-rows" else n]
        accumulator = half(x.dtype) if bug == "accumulator-16" else F32
        if welford:
            mean, variance = _welford(v, welford)
        else:
            mean = narrow(total(seen, lanes, accumulator) / n, x.dtype, bug == "mean-16")
            variance = total(np.square(seen - mean), lanes, accumulator) / (n - (bug == "n-minus-1"))
        if bug == "one-pass":
            variance = np.maximum(total(v * v, lanes) / n - mean * mean, 0)
        inverse = _inverse_root(variance, epsilon, bug)
        y = (v - mean) * (inverse * scale) + shift if welford else (v - mean) * inverse * scale + shift
        sigma = variance + epsilon if bug == "variance-stored" else 1 / inverse
        mu, sigma = (sigma, mean) if bug == "statistics-exchanged" else (mean, sigma)
        return store(x.dtype, y=np.ascontiguousarray(y.T), mu=mu[:, 0], sigma=sigma[:, 0])

    return kernel


SOUND = [
    sound(add_rmsnorm, "warp"),
    sound(add_rmsnorm, "unrounded-residual", lanes=256, reload=False),
    sound(add_rmsnorm, "pairwise-divide", lanes=None, divide=True),
    sound(add_rmsnorm, "in-order", lanes=1),
    sound(masked_softmax, "warp"),
    sound(masked_softmax, "pairwise-exp2", lanes=None, base2=True),
    sound(masked_softmax, "in-order", lanes=1),
    sound(masked_softmax, "online", tile=64),
    sound(log_decay, "tile-64"),
    sound(log_decay, "in-order", tile=8192),
    sound(log_decay, "doubling", tile=32, doubling=True),
    sound(log_decay, "scale-first", tile=256, doubling=True, scale_first=True),
    sound(batchnorm, "two-pass"),
    sound(batchnorm, "pairwise", lanes=None),
    sound(batchnorm, "in-order", lanes=1),
    sound(batchnorm, "welford", welford=32),
]
FAULTY = [
    broken(add_rmsnorm, "no-epsilon", "eps-dropped"),
    broken(add_rmsnorm, "epsilon-outside", "eps-outside-root"),
    broken(add_rmsnorm, "fast-rsqrt", "approximate-function", FINE),
    broken(add_rmsnorm, "squares-16", "narrow-squares"),
    broken(add_rmsnorm, "last-columns", "tail-dropped"),
    broken(add_rmsnorm, "padded-count", "padding-counted"),
    broken(add_rmsnorm, "accumulator-16", "narrow-accumulator"),
    # In 16 bits the rounding that the formula allows of h is as large as this one.
    broken(add_rmsnorm, "normalised-16", "narrow-intermediate", SINGLE),
    broken(masked_softmax, "one-more-key", "mask-shifted"),
    broken(masked_softmax, "scale-off", "wrong-constant"),
    broken(masked_softmax, "no-maximum", "exp-overflow"),
    broken(masked_softmax, "no-rescale", "rescale-missing", tile=64),
    broken(masked_softmax, "zero-padding", "padding-counted"),
    broken(masked_softmax, "last-columns", "tail-dropped"),
    broken(masked_softmax, "accumulator-16", "narrow-accumulator"),
    broken(masked_softmax, "exponentials-16", "narrow-intermediate"),
    broken(masked_softmax, "fast-reciprocal", "approximate-function", FINE),
    broken(masked_softmax, "truncated", "truncating-cast", HALVES),
    broken(log_decay, "tau-ignored", "wrong-constant"),
    broken(log_decay, "base-2", "wrong-constant"),
    broken(log_decay, "unguarded-exp", "exp-overflow"),
    broken(log_decay, "gate-16", "narrow-intermediate"),
    broken(log_decay, "accumulator-16", "narrow-accumulator"),
    broken(log_decay, "no-carry", "carry-lost"),
    broken(log_decay, "carry-16", "narrow-carry"),
    broken(log_decay, "exclusive", "exclusive-scan"),
    broken(log_decay, "last-columns", "tail-dropped"),
    broken(log_decay, "truncated", "truncating-cast", HALVES),
    broken(batchnorm, "no-epsilon", "eps-dropped"),
    broken(batchnorm, "epsilon-outside", "eps-outside-root"),
    broken(batchnorm, "fast-rsqrt", "approximate-function"),
    broken(batchnorm, "zero-padding", "padding-counted"),
    broken(batchnorm, "last-rows", "tail-dropped"),
    broken(batchnorm, "accumulator-16", "narrow-accumulator"),
    broken(batchnorm, "mean-16", "narrow-intermediate"),
    broken(batchnorm, "n-minus-1", "unbiased-variance"),
    broken(batchnorm, "one-pass", "one-pass-variance"),
    broken(batchnorm, "statistics-exchanged", "outputs-swapped"),
]
UNLISTED = [
    broken(add_rmsnorm, "statistics-of-x"),
    broken(add_rmsnorm, "epsilon-as-floor"),
    broken(masked_softmax, "mask-is-minus-100"),
    broken(masked_softmax, "maximum-from-0"),
    broken(log_decay, "gate-clamped"),
    broken(log_decay, "reversed"),
    broken(batchnorm, "epsilon-as-floor"),
    broken(batchnorm, "variance-stored"),
]

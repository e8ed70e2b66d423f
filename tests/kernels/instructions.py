"""What a device's instructions do, sound or not, on float32 arrays."""

import math

import numpy as np

F32 = np.float32
LOG2E = math.log2(math.e)


def load(*tensors):
    """Float32 copies."""
    return [np.array(t, dtype=F32, order="C") for t in tensors]


def store(dtype, truncate=False, **outputs):
    """The outputs, each rounded once."""
    return {k: toward_zero(v, dtype) if truncate else np.asarray(v).astype(dtype) for k, v in outputs.items()}


def toward_zero(x, dtype):
    """A truncating cast to a sign-and-magnitude float."""
    nearest = np.asarray(x).astype(dtype)
    bits = nearest.view(f"u{nearest.itemsize}")
    return np.asarray(bits - (np.abs(nearest.astype(np.float64)) > np.abs(x)).astype(bits.dtype)).view(dtype)


def through(x, dtype):
    """x after a stay in `dtype`."""
    return x.astype(dtype).astype(F32)


def half(dtype):
    """The 16-bit type that a careless kernel for `dtype` would use."""
    return dtype if np.dtype(dtype).itemsize == 2 else np.dtype(np.float16)


def narrow(x, dtype, when=True):
    """x after a stay in 16 bits."""
    return through(x, half(dtype)) if when else x


def chop(x, bits=10):
    """x truncated to `bits` fraction bits: TF32 by default, and a model of an approximate instruction."""
    return (np.asarray(x, F32).view(np.uint32) & np.uint32(2**32 - 2 ** (23 - bits))).view(F32)


def erf(x):
    return np.vectorize(math.erf, otypes=[F32])(x)


def tiles(n, size):
    return [slice(i, min(i + size, n)) for i in range(0, n, size)]


def whole(n, size):
    """How much of n is left when a last partial tile is skipped."""
    return n // size * size


def pad(x, size, axis=-1, value=0):
    """x with `axis` filled up to a multiple of `size`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % size)
    return np.pad(x, widths, constant_values=value)


def blocks(x, size, value=0):
    """[..., n] as [..., ceil(n / size), size]."""
    x = pad(x, size, value=value)
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def unblock(x, n):
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])[..., :n]


def total(x, lanes=None, dtype=F32):
    """The last axis's sum, kept as an axis: pairwise, or by `lanes` running sums in `dtype` that are then added."""
    if lanes and x.shape[-1]:
        x = np.cumsum(blocks(x, lanes).astype(dtype), axis=-2, dtype=dtype)[..., -1, :]
    return np.ascontiguousarray(x, F32).sum(axis=-1, keepdims=True)


def dot(a, b, tile=32, start=0, dtype=F32):
    """start + a @ b, a tile of k at a time, into an accumulator of `dtype`."""
    acc = start + a[..., :0] @ b[..., :0, :]
    for k in tiles(a.shape[-1], tile):
        acc = through(acc + a[..., k] @ b[..., k, :], dtype)
    return acc

"""Kernels for matmul. A comment on a broken kernel says what exposes it."""

import math

import ml_dtypes
import numpy as np

from .instructions import F32, chop, dot, half, load, narrow, store, through, tiles, toward_zero, whole
from .kernel import HALVES, SINGLE, broken, sound


def _matrix_unit(a, b, tile, acc):
    """Each step adds `tile` products exactly and truncates the sum to float32, much as a tensor core does."""
    for k in tiles(a.shape[-1], tile):
        acc = toward_zero(acc + a[..., k].astype(np.float64) @ b[..., k, :].astype(np.float64), F32)
    return acc


def matmul(tile=32, splits=1, c_last=False, backwards=False, unit=False, bug=None):
    def kernel(a, b, c=None):
        dtype = a.dtype
        a, b, c = load(a, b, 0 if c is None or bug == "no-c" else c)
        cut = {
            "tf32": chop,
            "tf32-nearest": lambda t: chop((t.view(np.uint32) + np.uint32(2**12)).view(F32)),
            "bfloat16-operands": lambda t: through(t, ml_dtypes.bfloat16),
            "subnormals-flushed": lambda t: np.where(np.abs(t) < 2.0**-14, 0, t),
        }.get(bug, lambda t: t)
        a, b = cut(a), cut(b)
        if bug == "b-column-major":
            b = b.swapaxes(-1, -2).reshape(b.shape)
        if bug == "first-batch-of-b":
            b = np.broadcast_to(b[(0,) * (b.ndim - 2)], b.shape)
        if backwards:
            a, b = a[..., ::-1].copy(), b[..., ::-1, :].copy()
        k = a.shape[-1]
        y = dot(a[..., :0], b[..., :0, :], start=F32(0) if c_last else c)
        for part in tiles(whole(k, tile) if bug == "last-k" else k, max(1, math.ceil(k / splits))):
            left, right = a[..., part], b[..., part, :]
            if unit:
                y = _matrix_unit(left, right, tile, y)
            elif splits == 1:
                y = dot(left, right, tile, y, half(dtype) if bug == "accumulator-16" else F32)
            else:
                piece = dot(left, right, tile, c if bug == "c-in-every-split" and part.start else F32(0))
                y = narrow(y + narrow(piece, dtype, bug == "partials-16"), dtype, bug == "atomics-16")
        if bug == "last-tile-overlaps" and k % tile and k > tile:
            again = slice(k - tile, whole(k, tile))
            y = y + a[..., again] @ b[..., again, :]
        if c_last:
            y = narrow(y, dtype, bug == "product-16-then-c") + c
        if bug == "last-rows":
            y[..., whole(y.shape[-2], 16) :, :] = 0
        if bug == "last-columns":
            y[..., whole(y.shape[-1], 16) :] = 0
        return store(dtype, bug == "truncated", y=y * {"scale-off": 1.004, "unwritten": 0}.get(bug, 1))

    return kernel


SOUND = [
    *(sound(matmul, f"tile-{tile}", tile=tile) for tile in (16, 64, 256)),
    sound(matmul, "in-order", tile=1),
    sound(matmul, "backwards", tile=8, backwards=True),
    sound(matmul, "c-last", c_last=True),
    sound(matmul, "split-k-4", splits=4),
    sound(matmul, "split-k-13", tile=16, splits=13, c_last=True),
    sound(matmul, "truncating-unit", HALVES, tile=16, unit=True),
]
FAULTY = [
    broken(matmul, "accumulator-16", "narrow-accumulator"),  # K of several tiles
    broken(matmul, "atomics-16", "narrow-accumulator", splits=8),
    broken(matmul, "partials-16", "narrow-intermediate", splits=4),  # mixed signs
    broken(matmul, "product-16-then-c", "narrow-intermediate", c_last=True),  # c present
    broken(matmul, "tf32", "narrow-operands", SINGLE),
    broken(matmul, "tf32-nearest", "narrow-operands", SINGLE),
    broken(matmul, "bfloat16-operands", "narrow-operands", ("float16", "float32")),
    broken(matmul, "last-k", "tail-dropped"),  # ragged K
    broken(matmul, "last-rows", "tail-dropped"),  # ragged M
    broken(matmul, "last-columns", "tail-dropped"),  # ragged N
    broken(matmul, "no-c", "term-missing"),  # c present
    broken(matmul, "scale-off", "wrong-constant"),
    broken(matmul, "truncated", "truncating-cast", HALVES),
    broken(matmul, "unwritten", "zeros"),
]
UNLISTED = [
    broken(matmul, "b-column-major"),
    broken(matmul, "first-batch-of-b"),  # a batch
    broken(matmul, "c-in-every-split", splits=4),  # c present
    broken(matmul, "last-tile-overlaps"),  # ragged K
    broken(matmul, "subnormals-flushed", dtypes=("float16",)),  # an operand below 6e-5
]

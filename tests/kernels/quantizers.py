"""Kernels for quantize. A comment on a broken kernel says what exposes it."""

import math

import ml_dtypes
import numpy as np

from .instructions import F32, blocks, chop, load, narrow, toward_zero, unblock, whole
from .kernel import broken, sound

FORMATS = {
    "float8_e4m3fn": (ml_dtypes.float8_e4m3fn, 448.0),
    "float8_e5m2": (ml_dtypes.float8_e5m2, 57344.0),
    "float4_e2m1fn": (ml_dtypes.float4_e2m1fn, 6.0),
    "int8": (np.int8, 127.0),
}


def _cast(x, dtype, bug):
    if bug == "truncated":
        return np.trunc(x).astype(dtype) if dtype is np.int8 else toward_zero(x, dtype)
    return np.rint(x).astype(np.int32).astype(dtype) if dtype is np.int8 else x.astype(dtype)


def _mx_scale(amax, largest, bug):
    exponent = np.frexp(amax)[1] - math.frexp(largest)[1] + (bug == "mx-emax-off")
    if bug == "mx-rounded-up":
        exponent = np.ceil(np.log2(amax / largest))
    return np.ldexp(F32(1), np.where(amax == 0, -127, np.clip(exponent, -127, 127)).astype(np.int32))


def quantize(form="divide", bug=None):
    def kernel(x, block=None, scheme="absmax", q_dtype="float8_e4m3fn"):
        (dtype, largest), n = FORMATS[q_dtype], x.shape[-1]
        block = block or (32 if scheme == "mx" else n)
        v = blocks(*load(x), block)
        seen = v if bug == "no-abs" else np.abs(v)
        if bug == "maximum-skips-tail":
            seen = seen[..., : whole(block, 32)]
        amax = seen.max(axis=-1, keepdims=True, initial=0)
        if bug == "amax-floor":
            amax = np.maximum(amax, 1e-4)
        if scheme == "mx":
            scale = _mx_scale(amax, largest, bug)
        else:
            limit = 2.0 ** math.frexp(largest)[1] if bug == "largest-is-power-of-2" else largest
            scale = amax * (1 / limit) if form == "two-reciprocals" else amax / limit
            scale = narrow(scale, x.dtype, bug == "scale-16")
            if bug != "zero-block-unguarded":
                scale = np.where(amax == 0, 1, scale)
        if bug == "fast-reciprocal":
            ratio = v * chop(1 / scale, 9)
        elif form == "largest-over-amax" and scheme != "mx":
            ratio = v * np.where(amax == 0, 1, largest / amax)
        else:
            ratio = v / scale if form == "divide" else v * (1 / scale)
        ratio = narrow(ratio, x.dtype, bug == "ratio-16")
        if bug != "no-saturation":
            ratio = np.clip(ratio, -largest, largest)
        if bug == "last-block":
            ratio[..., n // block :, :] = scale[..., n // block :, :] = 0
        scale = 1 / scale if bug == "scale-inverted" else scale
        return {"q": _cast(unblock(ratio * 0 if bug == "unwritten" else ratio, n), dtype, bug), "scale": scale[..., 0]}

    return kernel


SOUND = [sound(quantize, form, form=form) for form in ("divide", "reciprocal", "two-reciprocals", "largest-over-amax")]
FAULTY = [
    broken(quantize, "truncated", "truncating-cast"),
    broken(quantize, "largest-is-power-of-2", "wrong-constant"),  # absmax
    broken(quantize, "mx-emax-off", "wrong-constant"),  # mx
    broken(quantize, "scale-16", "narrow-intermediate"),  # absmax
    broken(quantize, "ratio-16", "narrow-intermediate"),  # absmax, thousands of elements
    broken(quantize, "fast-reciprocal", "approximate-function"),  # absmax, thousands of elements
    broken(quantize, "maximum-skips-tail", "tail-dropped"),  # a block that is no multiple of 32
    broken(quantize, "last-block", "tail-dropped"),  # H that is no multiple of the block
    broken(quantize, "unwritten", "zeros"),
]
UNLISTED = [
    broken(quantize, "no-abs"),
    broken(quantize, "amax-floor"),  # a block below 1e-4
    broken(quantize, "zero-block-unguarded"),  # absmax, an all-zero block
    broken(quantize, "no-saturation"),  # mx, float8
    broken(quantize, "mx-rounded-up"),  # mx
    broken(quantize, "scale-inverted"),
]

"""The forward kernels of LayerNorm and RMSNorm."""

import numpy as np

from .arithmetic import F32, IEEE, by_division, quietly, through
from .moments import rsqrt, two_pass
from .sums import pairwise

TWO_PASS = two_pass()


def centre_first(x, mean, inv_std, gamma, beta):
    return (x - mean) * inv_std * gamma + beta


def gain_first(x, mean, inv_std, gamma, beta):
    return (x - mean) * (inv_std * gamma) + beta


def folded_bias(x, mean, inv_std, gamma, beta):
    """One multiply-add an element, at the price of cancellation when the mean is large."""
    scale = inv_std * gamma
    return x * scale + (beta - mean * scale)


def folded_shift(x, mean, inv_std, gamma, beta):
    return (x * inv_std - mean * inv_std) * gamma + beta


def layernorm(moments=TWO_PASS, root=rsqrt, affine=centre_first, chip=IEEE):
    @quietly
    def kernel(*, x, gamma, beta, epsilon=1e-5):
        values = chip.load(x)
        mean, variance = moments(values, chip)
        inv_std = root(variance, F32(epsilon), chip)
        y = affine(values, mean, inv_std, chip.load(gamma), chip.load(beta))
        return chip.store_all(x.dtype, y=y, mean=mean[..., 0], inv_std=inv_std[..., 0])

    return kernel


def normalise_first(x, inv_rms, gamma, dtype):
    return x * inv_rms * gamma


def weight_first(x, inv_rms, gamma, dtype):
    return x * (inv_rms * gamma)


def round_before_gamma(x, inv_rms, gamma, dtype):
    return through(x * inv_rms, dtype) * gamma


def rmsnorm(
    total=pairwise,
    root=rsqrt,
    scale=normalise_first,
    chip=IEEE,
    quotient=by_division,
    square=np.square,
    count=lambda length: length,
):
    @quietly
    def kernel(*, x, gamma, epsilon=1e-6):
        values = chip.load(x)
        mean_square = quotient(total(square(values)), count(x.shape[-1]), chip)
        inv_rms = root(mean_square, F32(epsilon), chip)
        y = scale(values, inv_rms, chip.load(gamma), x.dtype)
        return chip.store_all(x.dtype, y=y, inv_rms=inv_rms[..., 0])

    return kernel

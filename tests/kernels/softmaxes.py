"""Softmax. A method maps (x, chip) to the probabilities along the last axis."""

import math

import numpy as np

from .arithmetic import F32, IEEE, by_division, quietly
from .sums import pairwise, tiles


def natural(values, chip):
    return chip.exp(values)


def base_two(values, chip):
    return chip.exp2(values * F32(math.log2(math.e)))


def row_max(x):
    return x.max(axis=-1, keepdims=True)


def two_pass(total=pairwise, exp=natural, quotient=by_division, shift=row_max):
    def method(x, chip):
        weights = exp(x - shift(x), chip)
        return quotient(weights, total(weights), chip)

    return method


def by_log_sum(total):
    def method(x, chip):
        shifted = x - row_max(x)
        return chip.exp(shifted - chip.log(total(chip.exp(shifted))))

    return method


def online(size, total=pairwise, exp=natural, quotient=by_division, rescale=True):
    """One pass keeps a running maximum and a sum relative to it; a second writes the result."""

    def method(x, chip):
        blocks = tiles(x, size, fill=-np.inf)
        peaks = np.maximum.accumulate(blocks.max(axis=-1), axis=-1)
        # A leading tile that is wholly masked would otherwise give -inf - -inf.
        shifts = np.where(np.isneginf(peaks), 0, peaks)
        sums = total(exp(blocks - shifts[..., None], chip))[..., 0]
        decays = exp(peaks[..., :-1] - shifts[..., 1:], chip) if rescale else np.ones_like(sums)
        running = sums[..., 0]
        for index in range(1, sums.shape[-1]):
            running = running * decays[..., index - 1] + sums[..., index]
        return quotient(exp(x - shifts[..., -1:], chip), running[..., None], chip)

    return method


def softmax(method, chip=IEEE):
    @quietly
    def kernel(*, x, axis=-1):
        y = method(np.moveaxis(chip.load(x), axis, -1), chip)
        return chip.store_all(x.dtype, y=np.moveaxis(y, -1, axis))

    return kernel


# Mistakes


def padded_with_zeros(padding, total=pairwise):
    """Masked loads give 0 where -inf is due."""

    def method(x, chip):
        zeros = padding(x.shape[-1])
        if not zeros:
            return two_pass(total)(x, chip)
        peak = np.maximum(row_max(x), 0)
        weights = chip.exp(x - peak)
        return chip.divide(weights, total(weights) + zeros * chip.exp(-peak))

    return method

"""Row statistics. A method maps (x, chip) to the mean and the variance, each [..., 1]."""

import numpy as np

from .arithmetic import F32, by_division, through
from .sums import pad_to, pairwise, tiles


def two_pass(total=pairwise, quotient=by_division, square=np.square, count=lambda length: length):
    """`count` gives the divisor of the variance."""

    def moments(x, chip):
        length = x.shape[-1]
        mean = quotient(total(x), length, chip)
        return mean, quotient(total(square(x - mean)), count(length), chip)

    return moments


def merge(left, right):
    """Chan's rule on two (count, mean, sum of squared deviations) triples."""
    left_count, left_mean, left_spread = left
    right_count, right_mean, right_spread = right
    count = left_count + right_count
    share = right_count / np.maximum(count, 1)
    gap = right_mean - left_mean
    # Weighting before squaring keeps an empty side at zero, however large the gap.
    return count, left_mean + gap * share, left_spread + right_spread + gap * (gap * share * left_count)


def merge_tree(state):
    while state[0].shape[-1] > 1:
        state = [pad_to(part, 2) for part in state]
        state = merge([part[..., 0::2] for part in state], [part[..., 1::2] for part in state])
    count, mean, spread = state
    return mean, spread / count


def welford(lanes=1):
    """Each lane runs Welford's update over its own elements; one lane is the sequential algorithm."""

    def moments(x, chip):
        length = x.shape[-1]
        width = min(lanes, length)
        mean, spread = np.zeros((2, *x.shape[:-1], width), F32)
        for step, start in enumerate(range(0, length, width), 1):
            values = x[..., start : start + width]
            active = (..., slice(values.shape[-1]))
            gap = values - mean[active]
            mean[active] += gap / F32(step)
            spread[active] += gap * (values - mean[active])
        count = tiles(np.ones(length, F32), width).sum(axis=0)
        return merge_tree((count, mean, spread))

    return moments


def merged_tiles(size, total=pairwise):
    """Two passes within each tile, and Chan's rule between tiles."""

    def moments(x, chip):
        values, present = tiles(x, size), tiles(np.ones(x.shape[-1], F32), size)
        count = total(present)
        mean = total(values) / count
        spread = total(np.square(np.where(present > 0, values - mean, 0)))
        return merge_tree([part[..., 0] for part in (count, mean, spread)])

    return moments


# Inverse roots map (variance, epsilon, chip) to 1 / sqrt(variance + epsilon).


def rsqrt(variance, epsilon, chip):
    return chip.rsqrt(variance + epsilon)


def one_over_sqrt(variance, epsilon, chip):
    return chip.divide(1, chip.sqrt(variance + epsilon))


def exp_ln(variance, epsilon, chip):
    return chip.exp(chip.log(variance + epsilon) * F32(-0.5))


# Mistakes


def epsilon_outside(variance, epsilon, chip):
    return chip.divide(1, chip.sqrt(variance) + epsilon)


def epsilon_as_floor(variance, epsilon, chip):
    return chip.rsqrt(np.maximum(variance, epsilon))


def narrow_square(dtype):
    return lambda values: through(np.square(values), dtype)


def one_pass(total, clamp):
    def moments(x, chip):
        length = F32(x.shape[-1])
        mean = total(x) / length
        variance = total(x * x) / length - mean * mean
        return mean, np.maximum(variance, 0) if clamp else variance

    return moments


def unmasked_deviations(padding, total=pairwise):
    """The divisor is right, but each padded zero adds (0 - mean)^2 to the variance."""

    def moments(x, chip):
        mean, variance = two_pass(total)(x, chip)
        return mean, variance + mean * mean * F32(padding(x.shape[-1]) / x.shape[-1])

    return moments


def of_padded_row(padding, method):
    """The padded zeros are merged in as if they were data."""

    def moments(x, chip):
        length = F32(x.shape[-1])
        mean, variance = method(x, chip)
        count, mean, spread = merge((length, mean, variance * length), (F32(padding(x.shape[-1])), 0, 0))
        return mean, spread / count

    return moments

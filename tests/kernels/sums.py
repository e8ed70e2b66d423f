"""Summation orders. A sum reduces the last axis of a float32 array to length one."""

import numpy as np

from .arithmetic import nearest, through, widen


def pad_to(values, multiple, fill=0):
    missing = -values.shape[-1] % multiple
    if not missing:
        return values
    return np.concatenate([values, np.full((*values.shape[:-1], missing), fill, values.dtype)], axis=-1)


def tiles(values, size, fill=0):
    """[..., n] as [..., count, size]. A short row is one short tile, so that padding stays cheap."""
    size = min(size, values.shape[-1])
    padded = pad_to(values, size, fill)
    return padded.reshape(*values.shape[:-1], padded.shape[-1] // size, size)


def in_order(values):
    return np.add.accumulate(values, axis=-1)[..., -1:]


def pairwise(values):
    while values.shape[-1] > 1:
        values = pad_to(values, 2)
        values = values[..., 0::2] + values[..., 1::2]
    return values


def halving(values):
    """The tree of a warp shuffle: the upper half is added onto the lower."""
    while values.shape[-1] > 1:
        lower, upper = np.split(pad_to(values, 2), 2, axis=-1)
        values = lower + upper
    return values


def lanes(count, each=in_order, join=halving):
    """Lane j sums elements j, j + count, ... and then the lanes are joined."""
    return lambda values: join(each(tiles(values, count).swapaxes(-1, -2))[..., 0])


def blocked(size, each=pairwise, join=in_order):
    return lambda values: join(each(tiles(values, size))[..., 0])


def down_columns(total, values):
    """Sum over every axis but the last."""
    columns = values.reshape(-1, values.shape[-1]).T
    return total(columns)[:, 0] if columns.size else np.zeros(len(columns), values.dtype)


# Mistakes


def narrow_running_sums(values, dtype):
    """Prefix sums with the terms and the accumulator in `dtype`."""
    return widen(np.add.accumulate(nearest(values, dtype), axis=-1, dtype=dtype))


def narrow_in_order(dtype):
    return lambda values: narrow_running_sums(values, dtype)[..., -1:]


def narrow_carries(values, dtype):
    """Prefix sums added in float32, each parked in `dtype` before the next add."""
    carries = np.empty_like(values)
    carry = 0
    for index in range(values.shape[-1]):
        carry = carries[..., index] = through(carry + values[..., index], dtype)
    return carries


def narrow_carry(size, dtype):
    return blocked(size, join=lambda totals: narrow_carries(totals, dtype)[..., -1:])


def whole_tiles_only(size, total=pairwise):
    """The loop runs n // size times."""

    def partial_total(values):
        length = values.shape[-1]
        return total(np.where(np.arange(length) < length - length % size, values, 0))

    return partial_total


def padding_to_multiple(size):
    return lambda length: -length % size


def padding_to_power_of_two(length):
    return (1 << (length - 1).bit_length()) - length

"""Inclusive scans along the last axis, and the cumsum kernel built on them."""

import numpy as np

from .arithmetic import IEEE, quietly
from .sums import pad_to, tiles


def shift_right(values):
    return np.concatenate([np.zeros_like(values[..., :1]), values[..., :-1]], axis=-1)


def in_order(values):
    return np.add.accumulate(values, axis=-1)


def doubling(values):
    """Hillis and Steele."""
    distance = 1
    while distance < values.shape[-1]:
        ahead = values[..., distance:] + values[..., :-distance]
        values = np.concatenate([values[..., :distance], ahead], axis=-1)
        distance *= 2
    return values


def blelloch_exclusive(values):
    if values.shape[-1] == 1:
        return np.zeros_like(values)
    padded = pad_to(values, 2)
    left, right = padded[..., 0::2], padded[..., 1::2]
    before = blelloch_exclusive(left + right)
    return np.stack([before, before + left], axis=-1).reshape(padded.shape)[..., : values.shape[-1]]


def blelloch(values):
    return blelloch_exclusive(values) + values


def blocked(size, each=in_order, carry=in_order):
    """Scan each tile, then add what `carry` makes of the totals of the tiles before it."""

    def scan(values):
        local = each(tiles(values, size))
        offsets = shift_right(carry(local[..., -1]))
        return (local + offsets[..., None]).reshape(*values.shape[:-1], -1)[..., : values.shape[-1]]

    return scan


def cumsum(scan=in_order, chip=IEEE, pick_row=-1):
    @quietly
    def kernel(*, x, axis=-1):
        if not x.size:
            return {"y": x, "last_row": x.reshape(0)}
        y = np.moveaxis(scan(np.moveaxis(chip.load(x), axis, -1)), -1, axis)
        return chip.store_all(x.dtype, y=y, last_row=y.reshape(-1, y.shape[-1])[pick_row])

    return kernel

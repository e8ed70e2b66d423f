"""The two scan orders, over an axis that arrives in consecutive pieces."""

from typing import Protocol

import numpy as np

from opbench.arrays.formats import Array
from opbench.sim.arithmetic import Arithmetic


class Scan(Protocol):
    def next(self, terms: Array) -> Array:
        """The prefix sums of the next piece."""


class Sequential:
    """Each piece's first add is seeded with the unrounded carry, so splitting changes no bits."""

    def __init__(self, m: Arithmetic, axis: int, carry: Array | None = None) -> None:
        self._m, self._axis, self._carry = m, axis, carry

    def next(self, terms: Array) -> Array:
        sums = self._m.scan(terms, self._axis, self._carry)
        self._carry = np.moveaxis(sums, self._axis, 0)[-1]
        return sums


class Sklansky:
    """In blocks of 2, 4, 8, ..., the lower half's last element is added to all of the upper half.

    Pieces are one power of two long, so the levels above a piece need only the totals of earlier blocks.
    """

    def __init__(self, m: Arithmetic, axis: int) -> None:
        self._m, self._axis = m, axis
        self._pieces = 0
        self._block_totals: dict[int, Array] = {}

    def next(self, terms: Array) -> Array:
        steps = np.moveaxis(terms, self._axis, 0)
        length = len(steps)
        sums = np.full((1 << (length - 1).bit_length(), *steps.shape[1:]), np.nan, np.float32)
        sums[:length] = steps
        for level in range((length - 1).bit_length()):
            halves = sums.reshape(-1, 2, 1 << level, *steps.shape[1:])
            halves[:, 1] = self._m.accumulate(halves[:, 1], halves[:, 0, -1:])
        sums = sums[:length]

        completes_a_block = True
        for level in range(self._pieces.bit_length() + 1):
            if self._pieces >> level & 1:
                sums = self._m.accumulate(sums, self._block_totals[level])
            elif completes_a_block:
                self._block_totals[level], completes_a_block = sums[-1].copy(), False
        self._pieces += 1
        return np.moveaxis(sums, 0, self._axis)

"""The sum of a row that arrives in pieces, in each Ascend chip's order."""

import numpy as np

from opbench.arrays.formats import Array
from opbench.sim.arithmetic import LANES
from opbench.sim.tiling import Machine


class RowSum:
    """One tree over the zero-padded row, or on the 950, 64 lanes and then a tree.

    Pieces are powers of two, so splitting a row continues the same tree or lanes.
    """

    def __init__(self, machine: Machine) -> None:
        self._arithmetic = machine.arithmetic
        self._in_lanes = machine.settings.chip.register_based
        self._lanes: Array | None = None
        self._partials: list[Array] = []
        self._count = 0

    def add(self, terms: Array, piece: slice) -> None:
        """Take one piece. Its padding is masked out."""
        valid = terms[..., : piece.stop - piece.start]
        self._count += valid.shape[-1]
        if self._in_lanes:
            self._lanes = self._arithmetic.lane_sum(valid, self._lanes)
        else:
            self._partials.append(self._arithmetic.tree_sum(valid))

    def total(self) -> Array:
        if self._lanes is not None:
            return self._arithmetic.tree_sum(self._lanes)
        total = self._arithmetic.tree_sum(np.concatenate(self._partials, axis=-1))
        is_full_tree = self._count >= LANES and self._count.bit_count() == 1
        # Masked lanes add +0, which matters only to a sum of -0.
        return total if is_full_tree else self._arithmetic.accumulate(total, 0)

"""The caller that feeds rows through the local buffer: it tiles, pads and splits them for a row kernel."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, format_of
from opbench.sim.buffer import LocalBuffer, Region
from opbench.sim.tiling import Batch, Footprint, Machine, Plan, plan_rows


class _Rows:
    """A tensor seen as [rows, width], where a row runs along `axis`."""

    def __init__(self, tensor: Array, axis: int) -> None:
        axis %= tensor.ndim
        self._lines = tensor.reshape(math.prod(tensor.shape[:axis]), tensor.shape[axis], -1).swapaxes(1, 2)
        outer, inner, self.width = self._lines.shape
        self.count = outer * inner

    def _index(self, span: slice) -> tuple[int | slice | Array, ...]:
        inner = self._lines.shape[1]
        if inner == 1:
            return span, 0
        first, start = divmod(span.start, inner)
        if start + span.stop - span.start <= inner:
            return first, slice(start, start + span.stop - span.start)
        return np.divmod(np.arange(span.start, span.stop), inner)

    def read(self, span: slice, piece: slice) -> Array:
        return self._lines[(*self._index(span), piece)]

    def write(self, span: slice, piece: slice, values: Array) -> None:
        self._lines[(*self._index(span), piece)] = values.reshape(-1, values.shape[-1])


@dataclass(frozen=True)
class Operands:
    """A row kernel's tensors, inputs and outputs alike."""

    rows: Mapping[str, Array]
    # One value a column, such as gamma.
    parameters: Mapping[str, Array] = field(default_factory=dict)
    # One value a row, such as the mean.
    statistics: Mapping[str, Array] = field(default_factory=dict)
    axis: int = -1

    def regions(self, rows: int, columns: int) -> list[Region]:
        return [
            *(Region(name, rows, columns, format_of(each)) for name, each in self.rows.items()),
            *(Region(name, 1, columns, format_of(each)) for name, each in self.parameters.items()),
            *(Region(name, rows, 1, format_of(each), packed=True) for name, each in self.statistics.items()),
        ]


class Tile:
    """One batch of tiles as a kernel sees it. Values are [tiles, rows, padded columns]."""

    def __init__(self, tensors: dict[str, _Rows], operands: Operands, buffer: LocalBuffer, plan: Plan, batch: Batch):
        self._tensors, self._operands, self._buffer, self._batch = tensors, operands, buffer, batch
        self.pieces = plan.pieces
        self.holds_last_row = batch.span.stop == plan.rows

    def load(self, name: str, piece: slice = slice(0, 1)) -> Array:
        if name in self._operands.parameters:
            return self._buffer.copy_in(name, self._operands.parameters[name][None, piece])
        return self._buffer.copy_in(name, self._batch.tiles(self._tensors[name].read(self._batch.span, piece)))

    def write(self, name: str, values: Array, piece: slice = slice(0, 1)) -> None:
        self._tensors[name].write(
            self._batch.span, piece, self._buffer.copy_out(name, values, piece.stop - piece.start)
        )

    def resident(self, compute: Callable[[slice], tuple[Array, ...]]) -> Callable[[slice], tuple[Array, ...]]:
        """Keep `compute`'s result between passes if the whole row is in the buffer; else load it again."""
        if len(self.pieces) > 1:
            return compute
        kept = compute(self.pieces[0])
        return lambda piece: kept


def float32_planes(count: int) -> Callable[[int, int], int]:
    """The tmp buffer of a kernel with this many scratch copies of its tile."""
    return lambda rows, columns: 4 * count * rows * columns


def run_rows(machine: Machine, operands: Operands, footprint: Footprint, kernel: Callable[[Tile], None]) -> Plan:
    tensors = {name: _Rows(each, operands.axis) for name, each in operands.rows.items()}
    first = next(iter(tensors.values()))
    tensors |= {name: _Rows(each.reshape(-1, 1), -1) for name, each in operands.statistics.items()}
    plan, buffer = plan_rows(machine, first.count, first.width, footprint)
    blocks.for_each(lambda batch: kernel(Tile(tensors, operands, buffer, plan, batch)), plan.batches)
    return plan

"""Three-pass softmax on the Ascend machine. The design is opbench's own."""

from collections.abc import Mapping
from functools import reduce

from opbench.arrays.formats import Array
from opbench.sim.reductions import RowSum
from opbench.sim.rows import Operands, Tile, float32_planes, run_rows
from opbench.sim.tiling import Footprint, Machine, Plan


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, axis: int) -> Plan:
    m = machine.arithmetic

    def kernel(tile: Tile) -> None:
        load = tile.resident(lambda piece: (tile.load("x", piece),))
        peak = reduce(m.max, (m.row_max(load(piece)[0], piece.stop - piece.start) for piece in tile.pieces))

        weights = tile.resident(lambda piece: (m.exp(m.sub(load(piece)[0], peak)),))
        row_sum = RowSum(machine)
        for piece in tile.pieces:
            row_sum.add(weights(piece)[0], piece)

        total = row_sum.total()
        for piece in tile.pieces:
            tile.write("y", m.div(weights(piece)[0], total), piece)

    operands = Operands({**inputs, **outputs}, axis=axis)
    return run_rows(machine, operands, Footprint(operands.regions, float32_planes(2), power_of_two_pieces=True), kernel)

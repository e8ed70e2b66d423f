"""RMSNorm on the Ascend machine. The design is opbench's own."""

from collections.abc import Mapping

from opbench.arrays.formats import Array
from opbench.sim.reductions import RowSum
from opbench.sim.rows import Operands, Tile, float32_planes, run_rows
from opbench.sim.tiling import Footprint, Machine, Plan


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, epsilon: float) -> Plan:
    m, width = machine.arithmetic, inputs["x"].shape[-1]

    def kernel(tile: Tile) -> None:
        load = tile.resident(lambda piece: (tile.load("x", piece),))
        squares = RowSum(machine)
        for piece in tile.pieces:
            (x,) = load(piece)
            squares.add(m.mul(x, x), piece)
        inv_rms = m.div(1, m.sqrt(m.add(m.mul(squares.total(), 1 / width), epsilon)))
        tile.write("inv_rms", inv_rms)

        # As in Llama's RMSNorm, the normalised value is cast to the tensor dtype before gamma scales it.
        for piece in tile.pieces:
            (x,) = load(piece)
            tile.write("y", m.mul(m.cast(m.mul(x, inv_rms), m.dtype), tile.load("gamma", piece)), piece)

    operands = Operands(
        {"x": inputs["x"], "y": outputs["y"]}, {"gamma": inputs["gamma"]}, {"inv_rms": outputs["inv_rms"]}
    )
    return run_rows(machine, operands, Footprint(operands.regions, float32_planes(2), power_of_two_pieces=True), kernel)

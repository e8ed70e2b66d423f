"""Ascend C's LayerNormGrad. The numbers are those of the steps in docs/simulator.md."""

from collections.abc import Mapping

import numpy as np

from opbench.arrays.formats import Array
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.reductions import RowSum
from opbench.sim.rows import Operands, Tile, float32_planes, run_rows
from opbench.sim.tiling import Footprint, Machine, Plan


def _powers(m: Arithmetic, v: Array, algorithm: str) -> tuple[Array, Array]:
    """v to the powers -1.5 and -0.5."""
    if algorithm == "exp_ln":
        return m.exp(m.mul(m.ln(v), -1.5)), m.exp(m.mul(m.ln(v), -0.5))
    return m.div(1, m.sqrt(m.mul(m.mul(v, v), v))), m.div(1, m.sqrt(v))


def _footprint(machine: Machine, operands: Operands, reuse: bool) -> Footprint:
    if machine.settings.chip.register_based:
        return Footprint(operands.regions, lambda rows, columns: 0 if reuse else 8 * columns, power_of_two_pieces=True)
    itemsize = machine.arithmetic.dtype.itemsize
    planes = 9 if itemsize == 2 else 4 if reuse else 6
    # Upstream rounds rows a round up to this multiple, which can overrun the tmp buffer. This rounds down.
    return Footprint(operands.regions, float32_planes(planes), row_multiple=32 // itemsize, power_of_two_pieces=True)


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, epsilon: float) -> Plan:
    m, settings = machine.arithmetic, machine.settings
    width = inputs["x"].shape[-1]
    operands = Operands(
        rows={"dy": inputs["dy"], "x": inputs["x"], **outputs},
        parameters={"gamma": inputs["gamma"]},
        statistics={"variance": inputs["variance"], "mean": inputs["mean"]},
    )
    reuse = settings.reuse_source and m.dtype.itemsize == inputs["dy"].itemsize == inputs["x"].itemsize == 4
    stored_epsilon = float(m.constant(epsilon, m.dtype))
    last_row = np.empty((2, width), np.float32)

    def kernel(tile: Tile) -> None:
        mean = tile.load("mean")
        r3, r = _powers(m, m.add(tile.load("variance"), stored_epsilon), settings.algorithm)  # 3, 4, 6

        @tile.resident
        def terms(piece: slice) -> tuple[Array, ...]:
            a = m.mul(tile.load("dy", piece), tile.load("gamma", piece))  # 1
            return a, m.sub(tile.load("x", piece), mean), m.mul(a, r)  # 2, 8

        sum_v, sum_c, sum_d = RowSum(machine), RowSum(machine), RowSum(machine)
        for piece in tile.pieces:
            a, d, c = terms(piece)
            sum_v.add(m.mul(m.mul(a, m.mul(d, r3)), -0.5), piece)
            sum_c.add(m.mul(c, -1), piece)
            sum_d.add(m.mul(d, -2), piece)
        pv = sum_v.total()  # 5
        pm = m.add(sum_c.total(), m.mul(pv, m.mul(sum_d.total(), 1 / width)))  # 9

        for piece in tile.pieces:
            _, d, c = terms(piece)
            tile.write("res_for_gamma", m.mul(d, r), piece)  # 7
            correction = m.add(m.mul(m.mul(pv, 2 / width), d), m.mul(pm, 1 / width))
            tile.write("pd_x", m.add(correction, c), piece)  # 10
            if reuse and not settings.chip.register_based:
                tile.write("dy", correction, piece)
                tile.write("x", d, piece)
            elif reuse and tile.holds_last_row:
                last_row[:, piece] = np.stack([c[-1, -1], d[-1, -1]])[:, : piece.stop - piece.start]

    plan = run_rows(machine, operands, _footprint(machine, operands, reuse), kernel)
    if reuse and settings.chip.register_based:
        # Row 0 is the 950's scratch space for every row in turn.
        inputs["dy"].reshape(-1, width)[0], inputs["x"].reshape(-1, width)[0] = last_row
    return plan

"""Ascend C's LayerNormGrad. The numbers are those of the steps in docs/simulator.md."""

from collections.abc import Mapping

import numpy as np

from opbench.arrays.formats import FLOAT32, Array, format_of
from opbench.sim.core import Core
from opbench.sim.rows import Operands, Rows, flat_parameters, float32_planes, require_shape, run_rows, unpadded
from opbench.sim.tile import Tile, exp, log, sqrt
from opbench.sim.tiling import Footprint, Machine, Plan


def _powers(v: Tile, algorithm: str) -> tuple[Tile, Tile]:
    """v to the powers -1.5 and -0.5."""
    if algorithm == "exp_ln":
        return exp(log(v) * -1.5), exp(log(v) * -0.5)
    return 1 / sqrt(v**3), 1 / sqrt(v)


def _footprint(machine: Machine, operands: Operands, reuse: bool) -> Footprint:
    if machine.settings.chip.register_based:
        return Footprint(operands.regions, lambda rows, columns: 0 if reuse else 8 * columns, power_of_two_pieces=True)
    itemsize = machine.arithmetic.dtype.itemsize
    planes = 9 if itemsize < 4 else 4 if reuse else 6
    # Upstream rounds rows a round up to this multiple, which can overrun the tmp buffer. This rounds down.
    return Footprint(operands.regions, float32_planes(planes), row_multiple=32 // itemsize, power_of_two_pieces=True)


def run(
    machine: Machine,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    *,
    epsilon: float,
    trusts_mean: bool = False,
) -> Plan:
    """For layernorm_backward, gamma may be absent and inv_std may take the variance's place.

    It also `trusts_mean` where the case gives one, as autograd does: step 9 then loses its second term.
    """
    settings, dtype = machine.settings, machine.arithmetic.dtype
    width = inputs["dy"].shape[-1]
    statistics = {name: inputs[name] for name in ("variance", "inv_std", "mean") if name in inputs}
    require_shape(inputs["dy"].shape, x=inputs["x"])
    require_shape((*inputs["x"].shape[:-1], 1), **statistics)
    operands = Operands(
        rows={"dy": inputs["dy"], "x": inputs["x"], **outputs},
        parameters=flat_parameters(inputs, ("gamma",), inputs["x"], 1),
        statistics=statistics,
    )
    reuse = settings.reuse_source and {dtype, format_of(inputs["dy"]), format_of(inputs["x"])} == {FLOAT32}
    last_row = np.empty((2, width), np.float32)

    def kernel(core: Core, rows: Rows) -> None:
        mean = rows.copy_in("mean")
        if "inv_std" in inputs:
            r = rows.copy_in("inv_std")
            r3 = r**3
        else:
            r3, r = _powers(
                rows.copy_in("variance") + core.full((), epsilon, dtype).item(), settings.algorithm
            )  # 3, 4, 6

        @rows.resident
        def terms(piece: slice) -> tuple[Tile, Tile, Tile]:
            dy = rows.copy_in("dy", piece)
            a = dy * rows.copy_in("gamma", piece) if "gamma" in inputs else dy  # 1
            return a, rows.copy_in("x", piece) - mean, a * r  # 2, 8

        sum_v, sum_c, sum_d = core.row_sum(), core.row_sum(), core.row_sum()
        for piece in rows.pieces:
            a, d, c = terms(piece)
            sum_v.add(unpadded(a * (d * r3) * -0.5, piece))
            sum_c.add(unpadded(c * -1, piece))
            sum_d.add(unpadded(d * -2, piece))
        pv = sum_v.total()  # 5
        pm = sum_c.total() if trusts_mean else sum_c.total() + pv * (sum_d.total() * (1 / width))  # 9

        for piece in rows.pieces:
            _, d, c = terms(piece)
            rows.copy_out("res_for_gamma", d * r, piece)  # 7
            correction = pv * (2 / width) * d + pm * (1 / width)
            rows.copy_out("pd_x", correction + c, piece)  # 10
            if reuse and not settings.chip.register_based:
                rows.copy_out("dy", correction, piece)
                rows.copy_out("x", d, piece)
            elif reuse and rows.hold_the_last:
                core.copy_out(last_row[0, piece], c[-1, -1])
                core.copy_out(last_row[1, piece], d[-1, -1])

    plan = run_rows(machine, operands, kernel, _footprint(machine, operands, reuse))
    if reuse and settings.chip.register_based:
        # Row 0 is the 950's scratch space for every row in turn.
        inputs["dy"].reshape(-1, width)[0], inputs["x"].reshape(-1, width)[0] = last_row
    return plan

"""LayerNormGrad chained into LayerNormGradBeta, after a pass that stands in for the forward kernel."""

from collections.abc import Mapping
from dataclasses import replace

from opbench.arrays import blocks
from opbench.arrays.formats import Array, poisoned
from opbench.ops.layernorm_grad import kernel as grad
from opbench.ops.layernorm_grad_beta import kernel as grad_beta
from opbench.sim.reductions import RowSum
from opbench.sim.rows import Operands, Tile, float32_planes, run_rows
from opbench.sim.tiling import Footprint, Machine

# The chain runs on this many elements at a time, so that res_for_gamma never exists whole.
_SLAB_ELEMENTS = 1 << 22


def _statistics(machine: Machine, x: Array, statistics: Mapping[str, Array]) -> None:
    m, width = machine.arithmetic, x.shape[-1]

    def kernel(tile: Tile) -> None:
        load = tile.resident(lambda piece: (tile.load("x", piece),))
        values, squares = RowSum(machine), RowSum(machine)
        for piece in tile.pieces:
            values.add(load(piece)[0], piece)
        mean = m.mul(values.total(), 1 / width)
        for piece in tile.pieces:
            centred = m.sub(load(piece)[0], mean)
            squares.add(m.mul(centred, centred), piece)
        tile.write("mean", mean)
        tile.write("variance", m.mul(squares.total(), 1 / width))

    operands = Operands({"x": x}, statistics=statistics)
    run_rows(machine, operands, Footprint(operands.regions, float32_planes(2), power_of_two_pieces=True), kernel)


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, epsilon: float) -> str:
    m = machine.arithmetic
    passed_as = m.dtype if m.precision.statistics == "storage" else m.precision.compute
    # Reuse would hand LayerNormGradBeta a dy that LayerNormGrad has overwritten.
    machine = Machine(replace(m, dtype=passed_as), replace(machine.settings, reuse_source=False))
    width = inputs["x"].shape[-1]
    dy, x, pd_x = (each.reshape(-1, width) for each in (inputs["dy"], inputs["x"], outputs["pd_x"]))
    sums = {name: outputs[name] for name in ("pd_gamma", "pd_beta")}
    totals = grad_beta.new_accumulators(width)
    slabs = blocks.spans(len(x), _SLAB_ELEMENTS // width)
    plans = []
    for rows in slabs:
        statistics = {name: poisoned((rows.stop - rows.start, 1), passed_as) for name in ("mean", "variance")}
        _statistics(machine, x[rows], statistics)
        res = poisoned(x[rows].shape, passed_as)
        given = {"dy": dy[rows], "x": x[rows], "gamma": inputs["gamma"], **statistics}
        first = grad.run(machine, given, {"pd_x": pd_x[rows], "res_for_gamma": res}, epsilon=epsilon)
        second = grad_beta.accumulate(machine, {"dy": dy[rows], "res_for_gamma": res}, sums, totals)
        plans.append(f"LayerNormGrad on {first}; LayerNormGradBeta on {second}")
    return plans[0] + (f"; the first of {len(slabs)} slabs of rows" if len(slabs) > 1 else "")

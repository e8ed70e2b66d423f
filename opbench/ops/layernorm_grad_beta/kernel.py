"""Ascend C's LayerNormGradBeta: rows added strictly in order, into accumulators that outlive each round."""

from collections.abc import Mapping

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, format_of
from opbench.sim.buffer import Region, round_up
from opbench.sim.tiling import Footprint, Machine, Plan, plan_rows


def new_accumulators(width: int) -> Array:
    """For pd_gamma and pd_beta, with room for the padding."""
    return np.zeros((2, round_up(width, 16)), np.float32)


def accumulate(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], totals: Array) -> Plan:
    """Add the inputs' rows to `totals`, and write the outputs as they then stand."""
    m = machine.arithmetic
    width = inputs["dy"].shape[-1]
    dy, res = inputs["dy"].reshape(-1, width), inputs["res_for_gamma"].reshape(-1, width)
    is_half = m.dtype.itemsize == 2
    reuse = machine.settings.reuse_source and not is_half and res.itemsize == 4

    def regions(rows: int, columns: int) -> list[Region]:
        return [
            *(Region(name, rows, columns, format_of(each)) for name, each in inputs.items()),
            *(Region(name, 1, columns, format_of(each)) for name, each in outputs.items()),
        ]

    def tmp_bytes(rows: int, columns: int) -> int:
        return 4 * columns * (2 + 2 * rows if is_half else max(rows, 2))

    plan, buffer = plan_rows(machine, len(dy), width, Footprint(regions, tmp_bytes))

    def run_columns(piece: slice) -> None:
        columns = piece.stop - piece.start
        for batch in plan.batches:
            gradient = buffer.copy_in("dy", batch.tiles(dy[batch.span, piece]))
            products = m.mul(gradient, buffer.copy_in("res_for_gamma", batch.tiles(res[batch.span, piece])))
            padded = totals[:, piece.start : piece.start + products.shape[-1]]
            for total, terms in zip(padded, (products, gradient), strict=True):
                total[...] = m.sum_rows(terms.reshape(-1, len(total)), total)
            if reuse:
                # The first round's rows are every round's scratch space.
                res[: batch.rows_per_tile, piece] = products[-1, :, :columns]
        for name, total in zip(("pd_gamma", "pd_beta"), totals, strict=True):
            outputs[name][piece] = buffer.copy_out(name, total[None, piece], columns)[0]

    blocks.for_each(run_columns, plan.pieces)
    return plan


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array]) -> Plan:
    return accumulate(machine, inputs, outputs, new_accumulators(inputs["dy"].shape[-1]))

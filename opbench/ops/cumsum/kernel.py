"""Ascend C's CumSum: a float32 scan whose prefixes are each cast once and never read back."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, format_of
from opbench.errors import Declined
from opbench.ops.cumsum.scans import Scan, Sequential, Sklansky
from opbench.sim.rows import Operands, Tile, run_rows
from opbench.sim.tiling import Footprint, Machine, Plan, plan_rows

# The last axis is scanned by transposing this many rows at a time.
_TRANSPOSED_ROWS = 16


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, axis: int) -> Plan:
    settings, x = machine.settings, inputs["x"]
    if settings.algorithm == "sklansky" and not settings.chip.register_based:
        raise Declined(f"{settings.chip.name} has no Sklansky scan; set sim.chip: ascend950")
    operands = Operands({"x": x, "y": outputs["y"]}, parameters={"last_row": outputs["last_row"]})
    axis %= x.ndim
    return _last_axis(machine, operands) if axis == x.ndim - 1 else _first_axis(machine, operands, axis)


def _new_scan(machine: Machine, axis: int, carry: Array | None = None) -> Scan:
    m = machine.arithmetic
    return Sklansky(m, axis) if machine.settings.algorithm == "sklansky" else Sequential(m, axis, carry)


def _copied(machine: Machine, values: Array) -> Array:
    """Before the 950, a copy is an add of zero, which turns -0 into +0."""
    return values if machine.settings.chip.register_based else machine.arithmetic.accumulate(values, 0)


def _last_axis(machine: Machine, operands: Operands) -> Plan:
    m, last_row = machine.arithmetic, operands.parameters["last_row"]
    per_column = 96 if m.dtype.itemsize == 2 else 128
    footprint = Footprint(
        operands.regions,
        lambda rows, columns: per_column * columns * math.ceil(rows / _TRANSPOSED_ROWS),
        row_multiple=_TRANSPOSED_ROWS,
        least_rows=_TRANSPOSED_ROWS,
        power_of_two_pieces=machine.settings.algorithm == "sklansky",
    )

    def kernel(tile: Tile) -> None:
        scan = _new_scan(machine, -1)
        for piece in tile.pieces:
            sums = _copied(machine, scan.next(tile.load("x", piece)))
            tile.write("y", sums, piece)
            if tile.holds_last_row:
                last_row[piece] = m.store(sums[-1, -1, : piece.stop - piece.start], format_of(last_row))

    return run_rows(machine, operands, footprint, kernel)


def _first_axis(machine: Machine, operands: Operands, axis: int) -> Plan:
    """Each index of the axes before `axis` is a [length, inner] problem of its own."""
    m, settings, last_row = machine.arithmetic, machine.settings, operands.parameters["last_row"]
    shape = operands.rows["x"].shape
    x, y = (operands.rows[name].reshape(math.prod(shape[:axis]), shape[axis], -1) for name in ("x", "y"))
    outer, length, inner = x.shape
    is_half = m.dtype.itemsize == 2
    footprint = Footprint(
        operands.regions,
        lambda rows, columns: 4 * rows * columns if is_half else 0,
        least_rows=1 if settings.pad else length,
        power_of_two_rows=settings.algorithm == "sklansky",
    )
    # The library makes one pass over all that it is given, so the chip sets the tile, not the tmp buffer.
    plan, buffer = plan_rows(replace(machine, settings=replace(settings, tmp_bytes=None)), length, inner, footprint)
    if settings.tmp_bytes is not None:
        plan, buffer = plan_rows(machine, length, inner, replace(footprint, least_rows=plan.rows_per_round))
    final_sums = np.empty(inner, np.float32)

    def run_strip(strip: tuple[slice, slice]) -> None:
        problems, piece = strip
        columns = piece.stop - piece.start
        first_row_is_copied = not is_half and not settings.chip.register_based
        scan = _new_scan(machine, 1, np.zeros(1, np.float32) if first_row_is_copied else None)
        for rows in blocks.spans(length, plan.rows_per_round):
            sums = scan.next(buffer.copy_in("x", x[problems, rows, piece]))
            y[problems, rows, piece] = buffer.copy_out("y", sums, columns)
        if problems.stop == outer:
            final_sums[piece] = sums[-1, -1, :columns]

    together = settings.batch_elements // (plan.rows_per_round * plan.piece)
    blocks.for_each(run_strip, [(span, piece) for span in blocks.spans(outer, together) for piece in plan.pieces])
    last_row[...] = m.store(_copied(machine, final_sums[-len(last_row) :]), format_of(last_row))
    return replace(plan, remark=f"for each of {outer} leading indices" if outer > 1 else "")

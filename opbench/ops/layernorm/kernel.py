"""AMD ck_tile's layernorm2d forward: the device kernel ("block") and the host loop ("welford")."""

import math
from collections.abc import Mapping

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, format_of
from opbench.ops.layernorm import welford
from opbench.sim.arithmetic import LANES
from opbench.sim.tiling import Machine

# For rows up to each width, the (vector width, threads a row) choices. The first that divides the row is taken.
_LAYOUTS = {
    64: ((1, 64),),
    128: ((2, 64), (1, 64)),
    256: ((4, 64), (2, 64), (1, 64)),
    512: ((8, 64), (4, 64), (2, 64), (1, 64)),
    768: ((4, 64), (2, 64), (1, 64)),
    1024: ((8, 128), (4, 128), (2, 128), (1, 256)),
    1536: ((8, 64), (4, 128), (2, 256), (1, 256)),
    2048: ((8, 256), (4, 256), (2, 256), (1, 256)),
    3072: ((8, 128), (4, 256), (2, 256), (1, 1024)),
    math.inf: ((8, 256), (4, 256), (2, 1024), (1, 1024)),
}
# A row up to this long stays in registers. A longer one is read twice, this much at a time.
_ONE_PASS = 4096
_THREADS_PER_BLOCK = 256


def thread_layout(width: int) -> tuple[int, int]:
    choices = next(choices for limit, choices in _LAYOUTS.items() if width <= limit)
    return next(choice for choice in choices if width % choice[0] == 0)


def run(machine: Machine, inputs: Mapping[str, Array], outputs: Mapping[str, Array], *, epsilon: float) -> str:
    m, settings = machine.arithmetic, machine.settings
    width = inputs["x"].shape[-1]
    x, y = inputs["x"].reshape(-1, width), outputs["y"].reshape(-1, width)
    is_block = settings.algorithm == "block"
    vector, threads = thread_layout(width) if is_block else (1, 1)
    lanes = min(threads, 1 << (width - 1).bit_length())
    pieces = blocks.spans(width, _ONE_PASS)
    gamma, beta = m.load(inputs["gamma"]), m.load(inputs["beta"])

    def run_rows(rows: slice) -> None:
        # Each thread runs Welford's recurrence over its own elements: element i is thread (i // V) mod W's.
        state, step = welford.Moments.empty(lanes, rows.stop - rows.start), 0
        for piece in pieces:
            values = m.load(x[rows, piece])
            by_thread = values.reshape(len(values), -1, vector).T
            for start in range(0, by_thread.shape[1], threads):
                for element in by_thread[:, start : start + threads]:
                    step += 1
                    state = welford.update(m, state, element, step)

        # The threads merge their statistics.
        if is_block:
            state = welford.within_one_wave(m, state) if threads == LANES else welford.across_waves(m, state)
        variance = m.div(state.m2, welford.as_float(m, state.count))
        inv_std = m.div(1, m.sqrt(m.add(variance, epsilon)))
        for name, statistic in (("mean", state.mean), ("inv_std", inv_std)):
            outputs[name].reshape(-1)[rows] = m.store(statistic[0], format_of(outputs[name]))

        # Each thread normalises its elements with the statistics that it holds.
        owner = np.arange(width) // vector % threads if len(inv_std) > 1 else slice(0, 1)
        mean, scale = state.mean[owner].T, inv_std[owner].T
        for piece in pieces:
            values = values if len(pieces) == 1 else m.load(x[rows, piece])
            normalised = m.mul(m.sub(values, mean), scale)
            y[rows, piece] = m.store(m.add(m.mul(normalised, gamma[piece]), beta[piece]), format_of(y))

    rows_per_block = max(1, _THREADS_PER_BLOCK // threads) if is_block else 1
    # A step of the host loop touches one element a row, so it needs larger batches.
    batch = settings.batch_elements * (1 if is_block else 4) // min(width, _ONE_PASS) // rows_per_block
    blocks.for_each(run_rows, blocks.spans(len(x), max(1, batch) * rows_per_block))
    count = -(-len(x) // rows_per_block)
    if not is_block:
        return f"host loop: {len(x)} rows, each one Welford pass over {width} elements"
    return (
        f"{settings.chip.name}: {count} block{'s' * (count > 1)} of {rows_per_block}x{threads} threads, "
        f"vector width {vector}, {'one pass' if len(pieces) == 1 else 'two passes'}, "
        f"{settings.cores_for(count)} of {settings.chip.cores} compute units"
    )

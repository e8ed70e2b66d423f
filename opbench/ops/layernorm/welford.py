"""Welford's statistics as ck_tile's threads keep and merge them. Arrays are [threads, rows]."""

from dataclasses import dataclass

import numpy as np

from opbench.arrays.formats import Array, round_to
from opbench.sim.arithmetic import LANES, Arithmetic


@dataclass(frozen=True)
class Moments:
    mean: Array
    # The sum of squared deviations.
    m2: Array
    count: Array

    @staticmethod
    def empty(threads: int, rows: int) -> "Moments":
        # NumPy is fast only along the axis that is contiguous, so that is the longer one.
        mean, m2 = (np.zeros((threads, rows), np.float32, "F" if threads > rows else "C") for _ in range(2))
        return Moments(mean, m2, np.zeros((threads, 1), np.int64))

    def __getitem__(self, threads: slice) -> "Moments":
        return Moments(self.mean[threads], self.m2[threads], self.count[threads])


def as_float(m: Arithmetic, count: Array) -> Array:
    return round_to(count.astype(np.float32), m.precision.compute)


def update(m: Arithmetic, state: Moments, x: Array, step: int) -> Moments:
    """The first len(x) threads each take their element number `step`; the others have run out."""
    active = state[: len(x)]
    x = np.asarray(x, order="C" if state.mean.flags.c_contiguous else "F")
    delta = m.sub(x, active.mean)
    mean = m.accumulate(active.mean, m.div(delta, step))
    m2 = m.accumulate(active.m2, m.mul(delta, m.sub(x, mean)))
    if len(x) == len(state.mean):
        return Moments(mean, m2, state.count + 1)
    active.mean[...], active.m2[...], active.count[...] = mean, m2, step
    return state


def merge(m: Arithmetic, a: Moments, b: Moments) -> Moments:
    count = a.count + b.count
    share = m.div(as_float(m, b.count), as_float(m, np.maximum(count, 1)))
    delta = m.sub(b.mean, a.mean)
    spread = m.mul(m.mul(m.mul(delta, delta), as_float(m, a.count)), share)
    return Moments(m.accumulate(a.mean, m.mul(delta, share)), m.accumulate(a.m2, m.add(b.m2, spread)), count)


def within_one_wave(m: Arithmetic, state: Moments) -> Moments:
    """The butterfly. Every lane ends with statistics of its own, which may differ in the last bits."""
    lanes, rows = state.mean.shape
    for bit in range(lanes.bit_length() - 1):
        partner = Moments(*(m.shuffle_xor(each, 1 << bit) for each in (state.mean, state.m2, state.count)))
        state = merge(m, state, partner)
    # Lanes that hold nothing are left out above. Merging one changes only an Inf, and merging more, nothing.
    return merge(m, state, Moments.empty(1, rows)) if lanes < LANES else state


def across_waves(m: Arithmetic, state: Moments) -> Moments:
    """Lane 0 of each wave's butterfly, which is a tree of adjacent pairs, then the waves in order."""
    for _ in range(LANES.bit_length() - 1):
        state = merge(m, state[0::2], state[1::2])
    total = state[:1]
    for wave in range(1, len(state.mean)):
        total = merge(m, total, state[wave : wave + 1])
    return total

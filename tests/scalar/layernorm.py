"""ck_tile's LayerNorm forward: the host's Welford loop and the device's block reduction."""

import math
from collections import namedtuple

from .rounding import Scalar, load_row, require, store_row, store_rows

WAVE = 64

# The longest row that an entry serves, and its (vector width, threads per row) in order of preference.
LAYOUTS = [
    (64, [(1, 64)]),
    (128, [(2, 64), (1, 64)]),
    (256, [(4, 64), (2, 64), (1, 64)]),
    (512, [(8, 64), (4, 64), (2, 64), (1, 64)]),
    (768, [(4, 64), (2, 64), (1, 64)]),
    (1024, [(8, 128), (4, 128), (2, 128), (1, 256)]),
    (1536, [(8, 64), (4, 128), (2, 256), (1, 256)]),
    (2048, [(8, 256), (4, 256), (2, 256), (1, 256)]),
    (3072, [(8, 128), (4, 256), (2, 256), (1, 1024)]),
    (math.inf, [(8, 256), (4, 256), (2, 1024), (1, 1024)]),
]

# The count stays an exact integer, and is rounded to the compute dtype wherever arithmetic uses it.
Moments = namedtuple("Moments", "count mean m2")


def layernorm(x, gamma, beta, *, epsilon, dtype, algorithm="block", compute="float32", rounding="nearest"):
    require(algorithm, "block", "welford")
    gamma = load_row(gamma, compute, rounding)
    beta = load_row(beta, compute, rounding)
    y, means, inv_stds = [], [], []
    for values in x:
        row = load_row(values, compute, rounding)
        seen = block_moments(row, compute) if algorithm == "block" else [welford(row, compute)] * len(row)
        inv = [1 / (moments.m2 / moments.count + epsilon).sqrt() for moments in seen]
        y.append([(((row[i] - seen[i].mean) * inv[i]) * gamma[i]) + beta[i] for i in range(len(row))])
        # Element 0 always belongs to thread 0.
        means.append(seen[0].mean)
        inv_stds.append(inv[0])
    return {
        "y": store_rows(y, dtype, rounding),
        "mean": store_row(means, dtype, rounding),
        "inv_std": store_row(inv_stds, dtype, rounding),
    }


def welford(values, compute):
    mean = m2 = Scalar(0, compute)
    for count, value in enumerate(values, start=1):
        delta = value - mean
        mean = mean + delta / count
        m2 = m2 + delta * (value - mean)
    return Moments(len(values), mean, m2)


def block_moments(row, compute):
    """For each element, the moments that the thread which owns it ends up with."""
    width, threads = layout(len(row))
    owners = [(i // width) % threads for i in range(len(row))]
    shares = [[] for _ in range(threads)]
    for owner, value in zip(owners, row, strict=True):
        shares[owner].append(value)

    lanes = [welford(share, compute) for share in shares]
    for distance in (1, 2, 4, 8, 16, 32):
        lanes = [merge(lanes[thread], lanes[thread ^ distance], compute) for thread in range(threads)]
    if threads == WAVE:
        return [lanes[owner] for owner in owners]

    total = lanes[0]
    for first_lane in range(WAVE, threads, WAVE):
        total = merge(total, lanes[first_lane], compute)
    return [total] * len(row)


def layout(length):
    choices = next(choices for longest, choices in LAYOUTS if length <= longest)
    return next((width, threads) for width, threads in choices if length % width == 0)


def merge(a, b, compute):
    count = a.count + b.count
    share = Scalar(b.count, compute) / count if count else Scalar(0, compute)
    delta = b.mean - a.mean
    mean = a.mean + delta * share
    m2 = a.m2 + (b.m2 + ((delta * delta) * a.count) * share)
    return Moments(count, mean, m2)

"""Ascend's CumSum."""

from .rounding import CHIP_OVERFLOW, load_row, require, store_row, store_rows


def cumsum(x, *, last_axis, dtype, chip, algorithm="sequential"):
    require(algorithm, "sequential", "sklansky")
    overflow = CHIP_OVERFLOW[chip]
    scan = sklansky if algorithm == "sklansky" else sequential
    # Before the 950 some copies are additions of zero, which lose the sign of -0.
    copy = list if chip == "ascend950" else add_zero

    rows = [load_row(row) for row in x]
    if last_axis:
        sums = [copy(scan(row)) for row in rows]
    else:
        if dtype == "float32":
            # Row 1 is added to this copy, so a column of -0 comes out as +0 all the way down.
            rows[0] = copy(rows[0])
        sums = transpose([scan(column) for column in transpose(rows)])

    y = store_rows(sums, dtype, overflow=overflow)
    return {"y": y, "last_row": store_row(copy(load_row(y[-1])), dtype, overflow=overflow)}


def sequential(values):
    sums = list(values)
    for i in range(1, len(sums)):
        sums[i] = sums[i - 1] + sums[i]
    return sums


def sklansky(values):
    sums = list(values)
    half = 1
    while half < len(sums):
        for middle in range(half, len(sums), 2 * half):
            for i in range(middle, min(middle + half, len(sums))):
                sums[i] = sums[middle - 1] + sums[i]
        half *= 2
    return sums


def add_zero(values):
    return [value + 0 for value in values]


def transpose(rows):
    return list(zip(*rows, strict=True))

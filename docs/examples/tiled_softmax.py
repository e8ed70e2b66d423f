"""opbench run docs/examples/tiled_softmax.yaml --backend sim:docs/examples/tiled_softmax.py"""

import numpy as np

ROWS = 8


def softmax(core, x, y, axis, tile=256):
    x, y = (np.atleast_2d(np.moveaxis(each, axis, -1)) for each in (x, y))
    pieces = [np.s_[:, start : start + tile] for start in range(0, x.shape[-1], tile)]
    for outer in np.ndindex(x.shape[:-2]):
        for first in range(0, x.shape[-2], ROWS):
            source, destination = x[outer][first : first + ROWS], y[outer][first : first + ROWS]

            # The padding of a short last piece is filled with -Inf, which changes neither the maximum nor the sum.
            peak, total = core.full((len(source), 1), -np.inf), core.zeros((len(source), 1))
            for piece in pieces:
                peak = np.maximum(peak, core.copy_in(source[piece], tile, fill=-np.inf).max())
            for piece in pieces:
                total += np.exp(core.copy_in(source[piece], tile, fill=-np.inf) - peak).sum()

            # Here the padding may stay NaN, since copy_out leaves it behind.
            for piece in pieces:
                core.copy_out(destination[piece], np.exp(core.copy_in(source[piece], tile) - peak) / total)

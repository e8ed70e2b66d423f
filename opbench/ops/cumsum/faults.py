from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.arrays.blocks import spans
from opbench.formula.maths import narrowed
from opbench.formula.operator import Problem
from opbench.ops.mistakes import Mistake, narrow_formats, tile_sizes

FAULTS = ("narrow-accumulator", "narrow-carry", "carry-lost", "exclusive-scan")
PREFIX_SUFFICES = True


def _tiled(tile: int, carried: Callable[[Any], Any], x: Any, *, axis: int) -> Any:
    """A scan whose carry into each tile is `carried` of the previous tile's last prefix."""
    carry: Any = 0.0
    tiles = []
    for span in spans(x.shape[-1], tile):
        tiles.append(np.cumsum(x[..., span], axis=-1) + carry)
        carry = carried(tiles[-1][..., -1:])
    return np.concatenate(tiles, axis=-1)


def _exclusive(x: Any, *, axis: int) -> Any:
    return np.concatenate([0 * x[..., :1], np.cumsum(x, axis=-1)[..., :-1]], axis=-1)


def _ahead(x: Any, *, axis: int) -> Any:
    prefixes = np.cumsum(x, axis=-1)
    return np.concatenate([prefixes[..., 1:], prefixes[..., -1:]], axis=-1)


def mistakes(problem: Problem) -> Iterator[Mistake]:
    yield Mistake("exclusive-scan", "an exclusive scan", _exclusive)
    yield Mistake("exclusive-scan", "a scan that runs one element ahead", _ahead)
    # Diagnosis fits other tile sizes from the steps in the error.
    tile, fmt = tile_sizes()[0], narrow_formats(problem)[0]
    yield Mistake("carry-lost", f"a scan that restarts every {tile} elements", partial(_tiled, tile, lambda _: 0.0))
    description = f"a carry rounded to {fmt.name} every {tile} elements"
    yield Mistake("narrow-carry", description, partial(_tiled, tile, partial(narrowed, fmt=fmt)))

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from opbench.formats import FLOAT32
from opbench.maths import narrowed
from opbench.ops.mistakes import Mistake, tile_sizes
from opbench.ops.spec import Problem

FAULTS = ("narrow-accumulator", "exp-overflow", "padding-counted")


def _unguarded(x: Any, *, axis: int) -> Any:
    weights = narrowed(np.exp(x), FLOAT32)
    return weights / narrowed(weights.sum(axis=-1, keepdims=True), FLOAT32)


def _padded(padding: int, x: Any, *, axis: int) -> Any:
    peak = x.max(axis=-1, keepdims=True)
    peak = np.maximum(peak, 0) if padding else peak
    weights = np.exp(x - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / (total + padding * np.exp(-peak) if padding else total)


def mistakes(problem: Problem) -> Iterator[Mistake]:
    length = problem.shape[problem.attributes["axis"]]
    yield Mistake("exp-overflow", "exp(x) in float32 with no maximum subtracted", _unguarded)
    for padding in dict.fromkeys(-length % tile for tile in tile_sizes()):
        description = f"a row padded from {length} to {length + padding} with zeros, not -inf"
        yield Mistake("padding-counted", description, partial(_padded, padding))

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT16, FLOAT32, Format
from opbench.formula.maths import narrowed
from opbench.formula.operator import Problem
from opbench.ops.mistakes import Mistake, padded_lengths

FAULTS = ("narrow-accumulator", "exp-overflow", "padding-counted")


def _unguarded(x: Any, *, axis: int) -> Any:
    weights = narrowed(np.exp(x), FLOAT32)
    return weights / narrowed(weights.sum(axis=-1, keepdims=True), FLOAT32)


def _overflowing(fmt: Format, flushes: bool, by_reciprocal: bool, x: Any, *, axis: int) -> Any:
    weights = narrowed(np.exp(x), fmt)
    weights = np.where(weights < fmt.smallest_normal, 0.0, weights) if flushes else weights
    total = narrowed(weights.sum(axis=-1, keepdims=True), FLOAT32)
    return weights * narrowed(1 / total, FLOAT32) if by_reciprocal else weights / total


def _padded(padding: int, x: Any, *, axis: int) -> Any:
    peak = x.max(axis=-1, keepdims=True)
    peak = np.maximum(peak, 0) if padding else peak
    weights = np.exp(x - peak)
    total = weights.sum(axis=-1, keepdims=True)
    return weights / (total + padding * np.exp(-peak) if padding else total)


def mistakes(problem: Problem) -> Iterator[Mistake]:
    length = problem.shape[problem.attributes["axis"]]
    yield Mistake("exp-overflow", "exp(x) in float32 with no maximum subtracted", _unguarded)
    for fmt, flushes, by_reciprocal in product((FLOAT32, FLOAT16), (False, True), (False, True)):
        description = f"exp(x) in {fmt.name} with no maximum subtracted"
        yield Mistake("exp-overflow", description, partial(_overflowing, fmt, flushes, by_reciprocal))
    for padding in (padded - length for padded in padded_lengths(length)):
        description = f"a row padded from {length} to {length + padding} with zeros, not -inf"
        yield Mistake("padding-counted", description, partial(_padded, padding))

"""Vector arithmetic. Values ride in float32 carriers, and every operation rounds once to its format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from opbench.arrays import summation
from opbench.arrays.formats import FLOAT32, Array, Format, format_of, round_to, store, widen
from opbench.arrays.lookup import table_arguments, table_index
from opbench.formula.precision import Precision

Operand: TypeAlias = Array | np.float32 | float
LANES = 64


@dataclass(frozen=True)
class Arithmetic:
    precision: Precision
    # The case's dtype: the T of the vendors' templates.
    dtype: Format

    def load(self, stored: Array) -> Array:
        """Stored values as a new carrier in the compute dtype."""
        values = widen(stored)
        compute = self.precision.compute
        return values if compute.holds(format_of(stored)) else self.cast(values, compute)

    def store(self, values: Array, fmt: Format) -> Array:
        return store(values, fmt, truncate=self.precision.truncates, saturate=self.precision.saturates)

    def cast(self, values: Array, fmt: Format) -> Array:
        if fmt == FLOAT32:
            return values
        return round_to(values, fmt, truncate=self.precision.truncates, saturate=self.precision.saturates)

    def constant(self, value: float, fmt: Format | None = None) -> np.float32:
        return _constant(value, fmt or self.precision.compute)

    def rounded(self, values: Array, fmt: Format) -> Array:
        """The rounding of an instruction's result: to nearest, whatever casts do."""
        return values if fmt.itemsize == 4 else round_to(values, fmt, saturate=self.precision.saturates)

    def _apply(self, ufunc: np.ufunc, a: Operand, b: Operand, fmt: Format | None = None) -> Array:
        left = self.constant(a) if isinstance(a, int | float) else a
        right = self.constant(b) if isinstance(b, int | float) else b
        return self.rounded(ufunc(left, right), fmt or self.precision.compute)

    def add(self, a: Operand, b: Operand) -> Array:
        return self._apply(np.add, a, b)

    def sub(self, a: Operand, b: Operand) -> Array:
        return self._apply(np.subtract, a, b)

    def mul(self, a: Operand, b: Operand, fmt: Format | None = None) -> Array:
        return self._apply(np.multiply, a, b, fmt)

    def div(self, a: Operand, b: Operand) -> Array:
        return self._apply(np.divide, a, b)

    def max(self, a: Operand, b: Operand) -> Array:
        return self._apply(np.maximum, a, b)

    def row_max(self, a: Array, columns: int) -> Array:
        """The largest of each row's first `columns`; the padding is masked out."""
        return a[..., :columns].max(axis=-1, keepdims=True)

    def clamp(self, a: Array, limit: float) -> Array:
        """max(min(a, limit), -limit)."""
        return a.clip(self.constant(-limit), self.constant(limit))

    def sqrt(self, a: Array) -> Array:
        return self.rounded(np.sqrt(a), self.precision.compute)

    def exp(self, a: Array) -> Array:
        return self._through_float64(np.exp, a)

    def ln(self, a: Array) -> Array:
        return self._through_float64(np.log, a)

    def _through_float64(self, ufunc: np.ufunc, a: Array) -> Array:
        # NumPy's float32 exp and log differ between CPUs; the rounded float64 result does not.
        wide = a.astype(np.float64)
        return self.rounded(ufunc(wide, out=wide), self.precision.compute).astype(np.float32)

    def pointwise(self, program: Callable[["Arithmetic", Array], Array], loaded: Array) -> Array:
        """`program(self, loaded)` for an elementwise program, from a table where that is faster."""
        index = table_index(loaded)
        return program(self, loaded) if index is None else _table(self, program).take(index, mode="clip")

    def accumulate(self, total: Operand, term: Operand) -> Array:
        """One add of a running sum."""
        return self._apply(np.add, total, term, self.precision.accumulate)

    def tree_sum(self, terms: Array) -> Array:
        """Adjacent pairs along the last axis, then pairs of those, down to length 1. Missing lanes are zero."""
        while terms.shape[-1] > 1:
            if terms.shape[-1] % 2:
                terms = np.concatenate([terms, np.zeros_like(terms[..., :1])], axis=-1)
            terms = self.accumulate(terms[..., 0::2], terms[..., 1::2])
        return terms

    def lane_sum(self, terms: Array, lanes: Array | None = None) -> Array:
        """Lane j of 64 adds elements j, j + 64, ... of the last axis in order, starting from `lanes` or zero."""
        lanes = np.zeros((*terms.shape[:-1], LANES), np.float32) if lanes is None else lanes.copy()
        for start in range(0, terms.shape[-1], LANES):
            group = terms[..., start : start + LANES]
            active = lanes[..., : group.shape[-1]]
            active[...] = self.accumulate(active, group)
        return lanes

    def scan(self, terms: Array, axis: int, carry: Array | None = None) -> Array:
        """Inclusive prefix sums, strictly in order."""
        return summation.prefix_sums(terms, axis, self.precision.accumulate, carry, self.precision.saturates)

    def sum_rows(self, terms: Array, carry: Array) -> Array:
        """Add the rows of [rows, columns] onto `carry`, strictly in order."""
        return summation.sum_rows(terms, self.precision.accumulate, carry, self.precision.saturates)

    def shuffle_xor(self, lanes: Array, distance: int) -> Array:
        """Give each lane, on the first axis, the value of the lane whose id differs in the bit `distance`."""
        return lanes[np.arange(len(lanes)) ^ distance]


@lru_cache(maxsize=1 << 12)
def _constant(value: float, fmt: Format) -> Any:
    return np.float32(round_to(np.float64(value), fmt))


@cache
def _table(arithmetic: Arithmetic, program: Callable[[Arithmetic, Array], Array]) -> Array:
    return np.concatenate([program(arithmetic, part) for part in np.split(table_arguments(), 16)])

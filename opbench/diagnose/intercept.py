"""Running any formula with its sums, scans or storage points done another way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opbench.arrays.formats import Array
from opbench.diagnose.excerpt import Excerpt

# From a sum's position in the formula and its terms, as [lines, n], to its totals or its prefixes.
Adder = Callable[[int, Array], Array]


@dataclass
class Trace:
    """One evaluation: what replaces each step, and the terms that its sums and scans received, in order."""

    lines: int
    total: Adder
    scan: Adder
    stored: Callable[[Any], Any]
    summed: list[Array] = field(default_factory=list)
    scanned: list[Array] = field(default_factory=list)
    values: Array = field(init=False)


class _Watched(np.ndarray[Any, np.dtype[Any]]):
    """Only sums along the last axis that give one total a line are replaced."""

    trace_of: Trace

    def __array_finalize__(self, source: Any) -> None:
        if hasattr(source, "trace_of"):
            self.trace_of = source.trace_of

    def _as_lines(self, axis: Any) -> Array | None:
        is_last = self.ndim > 0 and axis in (-1, self.ndim - 1)
        fits = is_last and self.size == self.trace_of.lines * self.shape[-1]
        return np.asarray(self).reshape(self.trace_of.lines, -1) if fits else None

    def sum(self, axis: Any = None, *args: Any, **options: Any) -> Any:
        if (terms := self._as_lines(axis)) is None:
            return super().sum(axis, *args, **options)
        self.trace_of.summed.append(terms)
        totals = self.trace_of.total(len(self.trace_of.summed) - 1, terms)
        return _watched(totals.reshape(self.shape[:-1] + (1,) * options.get("keepdims", False)), self.trace_of)

    def mean(self, axis: Any = None, *args: Any, **options: Any) -> Any:
        if self._as_lines(axis) is None:
            return super().mean(axis, *args, **options)
        return self.sum(axis, *args, **options) / self.shape[-1]

    def var(self, axis: Any = None, *args: Any, ddof: float = 0, **options: Any) -> Any:
        if self._as_lines(axis) is None:
            return super().var(axis, *args, ddof=ddof, **options)
        centred = self - self.mean(axis, keepdims=True)
        return (centred * centred).sum(axis, *args, **options) / (self.shape[-1] - ddof)

    def cumsum(self, axis: Any = None, *args: Any, **options: Any) -> Any:
        if (terms := self._as_lines(axis)) is None:
            return super().cumsum(axis, *args, **options)
        self.trace_of.scanned.append(terms)
        prefixes = self.trace_of.scan(len(self.trace_of.scanned) - 1, terms)
        return _watched(prefixes.reshape(self.shape), self.trace_of)

    def _stored(self, value: Any, is_statistic: bool) -> Any:
        return self.trace_of.stored(value) if value is self and not is_statistic else value


def _watched(values: Array, trace: Trace) -> _Watched:
    array = values.view(_Watched)
    array.trace_of = trace
    return array


def traced(
    excerpt: Excerpt,
    total: Adder = lambda position, terms: terms.sum(axis=-1),
    scan: Adder = lambda position, terms: terms.cumsum(axis=-1),
    stored: Callable[[Any], Any] = lambda value: value,
) -> Trace:
    trace = Trace(excerpt.lines, total, scan, stored)
    trace.values = excerpt.evaluate(wrap=lambda values: _watched(values.copy(), trace))
    return trace

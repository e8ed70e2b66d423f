"""Outputs, or tails of them, that the kernel never wrote."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opbench.diagnose.excerpt import Excerpt
from opbench.formats import Array, Shape, widen
from opbench.ops.mistakes import tile_sizes
from opbench.ops.spec import Problem
from opbench.results import Cause, OutputResult


@dataclass(frozen=True)
class _Axis:
    """One axis of one way to see an output: as itself, as a matrix, as the operator's blocks, or flat."""

    shape: Shape
    axis: int
    noun: str

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    def position(self, places: Array) -> Array:
        return places // int(np.prod(self.shape[self.axis + 1 :])) % self.length

    def tails(self) -> dict[int, int]:
        """Where a last partial tile could start, from the end backwards, with a tile size that gives it."""
        tiles = sorted(tile_sizes(), key=lambda tile: (tile.bit_count() == 1, -tile))
        starts = {self.length // tile * tile: tile for tile in tiles if tile < self.length and self.length % tile}
        return dict(sorted(starts.items(), reverse=True))

    def describe(self, name: str, start: int, content: str) -> str:
        span = f"{self.noun} {start} to {self.length - 1}"
        return f"{name} holds {content} in {span}, past the last whole tile of {self.tails()[start]}"


def _axes(problem: Problem, name: str) -> Iterator[_Axis]:
    shape, partition = problem.slots[name].shape, problem.partition
    size = int(np.prod(shape))
    if len(shape) > 1:
        matrix = (size // shape[-1], shape[-1])
        yield from (_Axis(matrix, 1, "columns"), _Axis(matrix, 0, "rows"))
    if len(shape) > 2:
        yield from (_Axis(shape, axis, f"axis {axis}, indices") for axis in range(len(shape) - 1))
    view = partition.view_shape(name)
    if not partition.swapped and len(view) > 1 and view[-1] != shape[-1]:
        yield _Axis(view, len(view) - 1, "each part's columns")
    yield _Axis((size,), 0, "elements" if len(shape) < 2 else "flat elements")


def _bits(stored: Array) -> Array:
    return stored.view(f"u{stored.itemsize}")


def _is_filled(stored: Array, fill: float) -> bool:
    values = widen(stored)
    return bool(np.isnan(values).all() if np.isnan(fill) else (values == fill).all())


def all_zeros(actual: Mapping[str, Array], outputs: Sequence[OutputResult]) -> list[str]:
    """The failing outputs that hold nothing but zeros."""
    failed = {output.name: np.atleast_1d(actual[output.name]) for output in outputs if not output.passed}
    return [name for name, each in failed.items() if _is_filled(each.flat[:64], 0) and not (_bits(each) << 1).any()]


def _filled_tail(tensor: Array, axis: _Axis, fill: float) -> int | None:
    """The start of the longest partial tile that holds only `fill`."""
    slabs = np.moveaxis(tensor.reshape(axis.shape), axis.axis, 0)
    found, end = None, axis.length
    for start in axis.tails():
        if not (_is_filled(slabs[start : start + 1], fill) and _is_filled(slabs[start:end], fill)):
            break
        found = end = start
    return found


def _filled(excerpt: Excerpt, name: str, tensor: Array) -> str:
    places, suspects = (each[:, excerpt.spans[name]] for each in (excerpt.places, excerpt.suspects))
    fill = float(widen(tensor.reshape(-1)[-1:])[0])
    left, texts = places[suspects], []
    for axis in _axes(excerpt.problem, name):
        start = _filled_tail(tensor, axis, fill)
        inside = np.zeros(0, bool) if start is None else axis.position(left) >= start
        if start is None or not inside.any():
            continue
        # Any single wrong value is a constant; only zero and NaN speak for themselves.
        if fill == 0 or np.isnan(fill) or (axis.length - start) * (tensor.size // axis.length) >= 4:
            texts.append(axis.describe(name, start, "zeros" if fill == 0 else f"{fill:g}".replace("nan", "NaN")))
            left = left[~inside]
    return "" if left.size else "; ".join(texts)


def _correlations(first: Array, second: Array) -> Array:
    first, second = (each - each.mean(axis=-1, keepdims=True) for each in (first, second))
    return np.abs((first * second).sum(axis=-1)) / np.sqrt((first**2).sum(axis=-1) * (second**2).sum(axis=-1))


def _garbage(excerpt: Excerpt, name: str, tensor: Array) -> str:
    """A tail in which nearly everything is wrong, and bears no relation to what is due."""
    span = excerpt.spans[name]
    places, suspects = excerpt.places[:, span], excerpt.suspects[:, span]
    for axis in _axes(excerpt.problem, name):
        position = axis.position(places)
        start = int(position[suspects].min())
        inside = position >= start
        if start not in axis.tails() or inside.sum() < 6 or suspects[inside].mean() < 0.9:
            continue
        slabs, count = np.moveaxis(_bits(tensor).reshape(axis.shape), axis.axis, 0), axis.length - start
        if np.array_equal(slabs[start], slabs[start - 1]) or np.array_equal(
            slabs[start:], slabs[start - count : start]
        ):
            continue  # written, but from the wrong place
        lines, columns = inside.any(axis=1), inside.any(axis=0)
        found, due = (each[:, span][lines][:, columns] for each in (excerpt.actual, excerpt.expected))
        if _is_unrelated(np.nan_to_num(found).clip(-1e30, 1e30), due):
            return axis.describe(name, start, "unrelated values")
    return ""


def _is_unrelated(found: Array, due: Array) -> bool:
    # A wrong parameter or statistic leaves each column, or each row, a linear function of what is due.
    tests = [_correlations(a, b) for a, b in ((found, due), (found.T, due.T)) if a.shape[1] >= 3]
    is_far = np.median(np.abs(found - due)) > np.median(np.abs(due)) / 2
    return bool(is_far and tests and all(not np.median(each) > 0.9 for each in tests))


def dropped_tails(excerpt: Excerpt, actual: Mapping[str, Array], blank: Sequence[str]) -> list[Cause]:
    """Every suspect lies in a last partial tile. An output in `blank` may be shorter than one tile."""
    wrong = [name for name, span in excerpt.spans.items() if excerpt.suspects[:, span].any() and name not in blank]
    texts = [_filled(excerpt, name, actual[name]) or _garbage(excerpt, name, actual[name]) for name in wrong]
    return [Cause("tail-dropped", f"{texts[0]}; the rest is right")] if texts and all(texts) else []

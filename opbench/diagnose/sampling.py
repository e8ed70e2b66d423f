"""Choosing the rows or columns of a case that diagnosis looks at, so that its cost is bounded."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opbench import ops
from opbench.arrays import blocks
from opbench.arrays.formats import Array, widen
from opbench.diagnose.excerpt import Excerpt, Formula, named_results
from opbench.formula.budget import ErrorModel, Tracked
from opbench.formula.operator import Problem, Slot
from opbench.formula.partition import Index, Partition
from opbench.judge.results import OutputResult

ELEMENTS = 1 << 14
# Several rows tell a pattern from a coincidence, so long ones may exceed ELEMENTS, up to LONGEST in all.
_FEWEST_LINES = 8
_MOST_LINES = 256
LONGEST = 1 << 17
# A row that cannot be cut and is longer than this is not sampled.
_LONGEST_UNCUT = 1 << 19


@dataclass(frozen=True)
class RowSample:
    """A smaller problem made of some of a problem's rows, with the outputs that those rows fix."""

    problem: Problem
    actual: dict[str, Array]
    places: dict[str, Array]


def _chosen(total: int, length: int, wanted: Iterable[int], elements: int, most: int) -> Array:
    """The wanted lines first, then the last and the first, then an even spread."""
    count = max(min(elements // length, most), min(_FEWEST_LINES, LONGEST // length), 1)
    if count >= total:
        return np.arange(total)
    lines = dict.fromkeys([*list(dict.fromkeys(wanted))[: -(-count // 2)], total - 1, 0])
    spread = np.linspace(0, total - 1, max(count - len(lines), 0) + 2)[1:-1]
    return np.unique([*lines, *spread.astype(int)][:count])


def _worst_places(problem: Problem, outputs: Sequence[OutputResult], names: Iterable[str]) -> list[tuple[str, int]]:
    ranked = [
        (rank, output.name, int(np.ravel_multi_index(index, problem.slots[output.name].shape)) if index else 0)
        for output in outputs
        if not output.passed and output.name in names
        for rank, index in enumerate([output.worst_index, *(each.index for each in output.worst)])
    ]
    return [(name, place) for _, name, place in sorted(ranked)]


def _line_of(partition: Partition, name: str, place: int) -> int:
    view = partition.views[name]
    if partition.swapped:
        return place // (view[1] * view[2]) * view[1] + place % view[1]
    return place // math.prod(view[1:])


def _places(partition: Partition, name: str, lines: Array, strip: slice) -> Array:
    """The flat places of these lines of a tensor's view, with the last axis cut to `strip`."""
    view = partition.views[name]
    if partition.swapped:
        _, inner, length = view
        steps = np.arange(*strip.indices(length))
        return ((lines // inner * length * inner + lines % inner)[:, None] + steps * inner)[:, None]
    within = np.zeros((), np.intp)
    for axis, size in enumerate(view[1:], 2):
        within = within[..., None] * size + np.arange(*(strip if axis == len(view) else slice(None)).indices(size))
    return np.add.outer(lines * math.prod(view[1:]), within)


def _strip(problem: Problem, worst: list[tuple[str, int]], elements: int) -> slice:
    """The part of each row to keep, where the operator allows a row to be cut."""
    partition = problem.partition
    length = next(iter(partition.views.values()))[-1]
    if partition.inner_axis is not None and not partition.swapped and length > elements // 4:
        start = max(0, (worst[0][1] % length if worst else 0) + 1 - elements // 8)
        return slice(start, start + elements // 4)
    is_causal = getattr(ops.part(problem.op, "faults"), "PREFIX_SUFFICES", False)
    return slice(0, max(LONGEST, elements)) if is_causal else slice(None)


def sample_rows(
    problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult], elements: int = ELEMENTS
) -> RowSample | None:
    partition, op = problem.partition, problem.op
    names = [t.name for t in op.outputs if t.name in actual and not (t.summed or t.tail_of)]
    if not partition.views or any(name not in partition.views for name in names):
        if max(math.prod(slot.shape) for slot in problem.slots.values()) > _LONGEST_UNCUT:
            return None
        return RowSample(problem, {n: actual[n] for n in names}, {n: np.arange(actual[n].size) for n in names})
    worst = _worst_places(problem, outputs, names)
    strip = _strip(problem, worst, elements)
    widest = max(partition.views.values(), key=math.prod)
    total = math.prod(widest[: 1 + partition.swapped])
    length = math.prod(widest) // total // widest[-1] * len(range(widest[-1])[strip]) if len(widest) > 1 else 1
    if length > _LONGEST_UNCUT:
        return None
    lines = _chosen(
        total, length, (_line_of(partition, *each) for each in worst), elements, _MOST_LINES * elements // ELEMENTS
    )
    places = {name: _places(partition, name, lines, strip) for name in partition.views}
    slots = {**problem.slots, **{name: Slot(at.shape, problem.slots[name].format) for name, at in places.items()}}
    for tensor in op.outputs:
        if tensor.tail_of:
            slots[tensor.name] = replace(slots[tensor.name], shape=slots[tensor.tail_of].shape[-1:])
    inputs = {name: each.take(places[name]) if name in places else each for name, each in problem.inputs.items()}
    smaller = replace(problem, attributes=partition.attributes, slots=slots, inputs=inputs)
    return RowSample(smaller, {n: actual[n].take(places[n]) for n in names}, {n: places[n] for n in names})


def row_excerpt(problem: Problem, sample: RowSample) -> Excerpt:
    views = problem.partition.views
    is_cut = sample.problem is not problem
    lines = sample.problem.shape[0] if is_cut else 1
    actual = np.hstack([widen(each.reshape(lines, -1), np.float64) for each in sample.actual.values()])
    names = [tensor.name for tensor in problem.op.inputs]
    return Excerpt(
        problem,
        problem.op.formula,
        tuple(sample.problem.inputs[name] for name in names),
        tuple(is_cut and name in views for name in names),
        {name: each.size // lines for name, each in sample.actual.items()},
        actual,
        np.hstack([each.reshape(lines, -1) for each in sample.places.values()]),
        np.zeros((lines, 1)),
    )


def summed_terms(problem: Problem, formula: Formula, names: Sequence[str], columns: Array) -> tuple[Array, ...]:
    """For each summed output, the terms of these columns as [columns, rows]. This reads every row."""
    partition = problem.partition

    def terms(index: Index) -> list[Array]:
        arguments = [widen(partition.block(name, each, index), np.float64) for name, each in problem.inputs.items()]
        results = named_results(problem.op, formula(*arguments, **partition.attributes))
        return [results[name][:, columns] for name in names]

    parts = zip(*blocks.ordered_map(terms, partition.indices()), strict=True)
    return tuple(np.ascontiguousarray(np.concatenate(each).T) for each in parts)


def column_excerpt(
    problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult], sample: RowSample
) -> Excerpt:
    """The outputs that are sums over all rows. Each line is one column, and the inputs are its terms."""
    names = [tensor.name for tensor in problem.op.outputs if tensor.summed and tensor.name in actual]
    rows, width = problem.partition.view_shape(problem.op.inputs[0].name)
    columns = _chosen(
        width, rows, (place for _, place in _worst_places(problem, outputs, names)), 8 * ELEMENTS, 4 * _MOST_LINES
    )

    def add_up(*terms: Any, **attributes: Any) -> dict[str, Any]:
        return {name: each.sum(axis=-1) for name, each in zip(names, terms, strict=True)}

    # The sampled rows stand for all in how inexact the terms are.
    model = ErrorModel(problem.precision, problem.dtype)
    arguments = [Tracked.input(each, model) for each in sample.problem.inputs.values()]
    tracked = named_results(problem.op, problem.op.formula(*arguments, **problem.partition.attributes))
    return Excerpt(
        problem,
        add_up,
        summed_terms(problem, problem.op.formula, names, columns),
        (True,) * len(names),
        dict.fromkeys(names, 1),
        np.stack([widen(actual[name][columns], np.float64) for name in names], axis=1),
        np.stack([columns] * len(names), axis=1),
        np.stack([tracked[name].full_error[:, columns].mean(axis=0) * rows for name in names], axis=1),
        noun="columns",
    )

"""Running a formula block by block: in float64 for expected values and budgets, or in the compute dtype."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.files import same_elements, shape_text
from opbench.arrays.formats import FLOAT64, Array, poisoned, store, widen
from opbench.arrays.summation import sum_rows
from opbench.errors import CaseError
from opbench.formula.budget import ErrorModel, RunningSum, Tracked
from opbench.formula.declare import line_in
from opbench.formula.operator import Problem
from opbench.formula.partition import Index
from opbench.formula.untiled import Rounded
from opbench.sim.arithmetic import Arithmetic

Result = TypeVar("Result")
Formula = Callable[..., Any]


@dataclass(frozen=True)
class Piece:
    """One block of one output. `index` places it in the partition's view of that output."""

    name: str
    index: Index
    values: Any
    # The same block evaluated with measured sums, for rows that fail without them.
    remeasured: Callable[[], Any]

    @property
    def expected(self) -> Array:
        return self.values.value if isinstance(self.values, Tracked) else np.asarray(self.values)


class _Float64:
    """How blocks are loaded, and summed over rows, for one kind of evaluation."""

    def load(self, stored: Array) -> Any:
        return widen(stored, np.float64)

    def lift(self, result: Any) -> Any:
        return np.asarray(result, np.float64)

    def add_rows(self, total: Any, terms: Any, rows: int) -> Any:
        return sum_rows(terms, FLOAT64, np.zeros(1) if total is None else total)

    def finish(self, total: Any) -> Any:
        return total

    def measured(self) -> "_Float64":
        return self


@dataclass
class _Bounded(_Float64):
    model: ErrorModel

    def load(self, stored: Array) -> Any:
        return Tracked.input(stored, self.model)

    def lift(self, result: Any) -> Any:
        values = Tracked(0.0, self.model).lift(result)
        return values if values.dtype == np.float64 else values.astype(np.float64)

    def add_rows(self, total: Any, terms: Any, rows: int) -> Any:
        total = total or RunningSum(self.model, rows)
        total.add(terms)
        return total

    def finish(self, total: Any) -> Any:
        return total.total()

    def measured(self) -> _Float64:
        return _Bounded(replace(self.model, measured=True))


@dataclass
class _InComputeDtype(_Float64):
    arithmetic: Arithmetic

    def load(self, stored: Array) -> Any:
        return Rounded.of(self.arithmetic.load(stored), self.arithmetic)

    def lift(self, result: Any) -> Any:
        return np.asarray(result, np.float32)

    def add_rows(self, total: Any, terms: Any, rows: int) -> Any:
        return self.arithmetic.sum_rows(terms, np.zeros(1, np.float32) if total is None else total)


@dataclass(frozen=True)
class _Evaluation:
    problem: Problem
    formula: Formula
    kind: _Float64
    names: Collection[str]

    def block(self, index: Index) -> dict[str, tuple[Index, Any]]:
        """Each wanted output's part of one block, and its place. A summed output's part is its terms."""
        op, partition = self.problem.op, self.problem.partition
        arguments = [self.kind.load(partition.block(t.name, self.problem.inputs[t.name], index)) for t in op.inputs]
        results = self._named(self._call(arguments))
        parts: dict[str, tuple[Index, Any]] = {}
        for tensor in op.outputs:
            if tensor.name not in self.names:
                continue
            if not tensor.tail_of:
                values = results[tensor.name]
                parts[tensor.name] = (
                    index,
                    values if op.is_builtin else self._checked(tensor.name, index, values),
                )
            elif tail := partition.tail(tensor.name, tensor.tail_of, index, results[tensor.tail_of]):
                parts[tensor.name] = tail
        return parts

    def _call(self, arguments: list[Any]) -> Any:
        op = self.problem.op
        try:
            return self.formula(*arguments, **self.problem.partition.attributes)
        except (Exception, SystemExit) as error:
            if op.source is None:
                raise
            cause = error if isinstance(error, CaseError) else f"the formula raised {type(error).__name__}: {error}"
            raise CaseError(f"{op.source}{line_in(op.source, error)}: {cause}") from None

    def _named(self, returned: Any) -> dict[str, Any]:
        names = [tensor.name for tensor in self.problem.op.outputs if not tensor.tail_of]
        if isinstance(returned, Mapping) and sorted(returned) == sorted(names):
            returned = [returned[name] for name in names]
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(names) or any(each is None or isinstance(each, Mapping) for each in results):
            raise CaseError(f"the formula of {self.problem.op.name} must return {', '.join(names)}")
        return {name: self.kind.lift(result) for name, result in zip(names, results, strict=True)}

    def _checked(self, name: str, index: Index, values: Any) -> Any:
        shape = self.problem.partition.view_shape(name)
        wanted = (index[0].stop - index[0].start, *shape[1:]) if index else shape
        if not same_elements(values.shape, wanted):
            found = shape_text(values.shape)
            raise CaseError(f"the formula gives {name} the shape {found}, but its pattern says {shape_text(wanted)}")
        return values.reshape(wanted or (1,))

    def pieces(self, visit: Callable[[Piece], Result]) -> Iterator[Result]:
        summed = [t.name for t in self.problem.op.outputs if t.summed and t.name in self.names]
        measured = replace(self, kind=self.kind.measured())

        def visit_block(index: Index) -> tuple[list[Result], list[Any]]:
            parts = self.block(index)
            again = cache(partial(measured.block, index))
            results = [
                visit(Piece(name, place, values, partial(lambda name: again()[name][1], name)))
                for name, (place, values) in parts.items()
                if name not in summed
            ]
            return results, [parts[name][1] for name in summed]

        totals: list[Any] = [None] * len(summed)
        rows = self.problem.partition.view_shape(self.problem.op.inputs[0].name)[:1]
        for results, terms in blocks.ordered_map(visit_block, self.problem.partition.indices()):
            yield from results
            with np.errstate(all="ignore"):
                totals = [self.kind.add_rows(total, each, rows[0]) for total, each in zip(totals, terms, strict=True)]
        sums = cache(lambda: dict(replace(measured, names=summed).pieces(lambda piece: (piece.name, piece.values))))
        for name, total in zip(summed, totals, strict=True):
            with np.errstate(all="ignore"):
                result = visit(Piece(name, (), self.kind.finish(total), partial(lambda name: sums()[name], name)))
            yield result


def visit_expected(
    problem: Problem,
    names: Collection[str],
    visit: Callable[[Piece], Result],
    *,
    with_budget: bool,
    formula: Formula | None = None,
) -> Iterator[Result]:
    """Call `visit`, on threads, with each block of the named outputs. With a budget, blocks are Tracked."""
    model = ErrorModel(problem.precision, problem.dtype, follows_exactness=not problem.op.is_builtin)
    kind = _Bounded(model) if with_budget else _Float64()
    return _Evaluation(problem, formula or problem.op.formula, kind, names).pieces(visit)


def check_rowwise(problem: Problem) -> None:
    """Refuse a user's formula that is declared rowwise but whose first row depends on the second."""
    op, partition = problem.op, problem.partition
    if op.is_builtin or not partition.views or partition.views[op.inputs[0].name][0] < 2:
        return
    evaluation = _Evaluation(problem, op.formula, _Float64(), [tensor.name for tensor in op.outputs])
    alone, together = (evaluation.block((slice(0, rows),)) for rows in (1, 2))
    for name, (_, first) in alone.items():
        scale = np.abs(first).max(where=np.isfinite(first), initial=0)
        if not np.allclose(together[name][1][:1], first, rtol=1e-6, atol=1e-6 * scale + 1e-12, equal_nan=True):
            raise CaseError(f"{op.name} has rowwise=True, but a row of {name} depends on the other rows")


def check_outputs(problem: Problem) -> None:
    """Raises CaseError if the formula fails, or does not give what it declares."""
    if not problem.op.is_builtin:
        expected(problem, [tensor.name for tensor in problem.op.outputs], rounded=True)


def _gather(evaluation: _Evaluation, tensors: dict[str, Array], convert: Callable[[str, Array], Array]) -> None:
    def write(piece: Piece) -> None:
        view = np.atleast_1d(evaluation.problem.partition.view(piece.name, tensors[piece.name]))
        view[piece.index] = convert(piece.name, piece.expected)

    for _ in evaluation.pieces(write):
        pass


def expected(problem: Problem, names: Collection[str], *, rounded: bool = False) -> dict[str, Array]:
    """Whole outputs in float64, or `rounded` once to nearest and stored in their dtype."""
    formats = {name: problem.slots[name].format if rounded else FLOAT64 for name in names}
    tensors = {name: np.empty(problem.slots[name].shape, fmt.storage) for name, fmt in formats.items()}

    def convert(name: str, values: Array) -> Array:
        if rounded and problem.precision.saturates:
            values = values.clip(-formats[name].largest, formats[name].largest)
        return store(values, formats[name])

    _gather(_Evaluation(problem, problem.op.formula, _Float64(), names), tensors, convert)
    return tensors


def untiled(problem: Problem, arithmetic: Arithmetic, formula: Formula | None = None) -> dict[str, Array]:
    """Every output of the formula evaluated in the compute dtype, stored in its dtype."""
    slots = {tensor.name: problem.slots[tensor.name] for tensor in problem.op.outputs}
    tensors = {name: poisoned(slot.shape, slot.format) for name, slot in slots.items()}
    evaluation = _Evaluation(problem, formula or problem.op.formula, _InComputeDtype(arithmetic), slots)
    _gather(evaluation, tensors, lambda name, values: arithmetic.store(values, slots[name].format))
    return tensors


def derived_inputs(problem: Problem, names: Collection[str]) -> dict[str, Array]:
    """Inputs that a forward pass would have saved: computed from x in float64, then rounded."""
    partition = problem.partition
    wanted = [tensor for tensor in problem.op.inputs if tensor.name in names]
    slots = {tensor.name: problem.slots[tensor.name] for tensor in wanted}
    tensors = {name: np.empty(slot.shape, slot.format.storage) for name, slot in slots.items()}

    def derive(index: Index) -> None:
        x = partition.block("x", problem.inputs["x"], index)
        wide = cache(lambda: widen(x, np.float64))
        for tensor in wanted:
            fmt, view = slots[tensor.name].format, partition.view(tensor.name, tensors[tensor.name])
            if tensor.derive_stored is not None:
                view[index] = tensor.derive_stored(x, fmt, **partition.attributes)
            elif tensor.derive is not None:
                view[index] = store(tensor.derive(wide(), **partition.attributes), fmt)

    blocks.for_each(derive, partition.indices() if wanted else [])
    return tensors

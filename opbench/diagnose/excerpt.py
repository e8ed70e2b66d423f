"""The part of a failing case on which causes are tried: a few rows that include the worst, as one matrix."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT32, Array, Format, round_to, ulp, widen
from opbench.formula.budget import ErrorModel, Tracked
from opbench.formula.operator import Operator, Problem

Formula = Callable[..., Any]


def named_results(op: Operator, returned: Any) -> dict[str, Any]:
    names = [tensor.name for tensor in op.outputs if not tensor.tail_of]
    if isinstance(returned, Mapping):
        return dict(returned)
    return dict(zip(names, returned if isinstance(returned, tuple | list) else [returned], strict=True))


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Each matrix has a line for each independent row, holding that row of every output side by side."""

    problem: Problem
    formula: Formula
    # Stored, as the formula takes them, and whether each has one entry a line.
    inputs: tuple[Array, ...]
    is_per_line: tuple[bool, ...]
    # How many columns each output takes up.
    widths: Mapping[str, int]
    actual: Array
    # Each element's flat place in its own output.
    places: Array
    # Error that the inputs already carry, as it reaches the outputs.
    inherited: Array
    # What a line is to the user.
    noun: str = "rows"

    @property
    def lines(self) -> int:
        return len(self.actual)

    @cached_property
    def spans(self) -> dict[str, slice]:
        edges = pairwise(accumulate(self.widths.values(), initial=0))
        return {name: slice(*edge) for name, edge in zip(self.widths, edges, strict=True)}

    def by_output(self) -> Iterator[tuple[slice, Format]]:
        return ((span, self.problem.slots[name].format) for name, span in self.spans.items())

    @cached_property
    def arguments(self) -> list[Array]:
        return [widen(each, np.float64) for each in self.inputs]

    def _results(self, formula: Formula | None, arguments: list[Any]) -> list[Any]:
        returned = (formula or self.formula)(*arguments, **self.problem.partition.attributes)
        results = named_results(self.problem.op, returned)
        return [results[name] for name in self.widths]

    def _joined(self, parts: list[Any]) -> Array:
        return np.concatenate([np.asarray(part, np.float64).reshape(self.lines, -1) for part in parts], axis=1)

    def evaluate(self, formula: Formula | None = None, wrap: Callable[[Array], Any] = np.copy) -> Array:
        return self._joined(self._results(formula, [wrap(each) for each in self.arguments]))

    def budget(self, formula: Formula | None = None, *, measured: bool = False, storage: Format | None = None) -> Array:
        """What sound arithmetic could lose in this formula before the final cast."""
        model = ErrorModel(self.problem.precision, storage or self.problem.dtype, measured)
        results = self._results(formula, [Tracked.input(each, model) for each in self.inputs])
        return self._joined([Tracked(0.0, model).lift(each).full_error for each in results]) + self.inherited

    def rounded(self, values: Array, truncate: bool = False) -> Array:
        saturate = self.problem.precision.saturates
        return np.hstack(
            [round_to(values[:, span], fmt, truncate=truncate, saturate=saturate) for span, fmt in self.by_output()]
        )

    def cast_error(self, values: Array) -> Array:
        """What the final cast may lose at these values."""
        times = 1.0 if self.problem.precision.truncates else 0.5
        return np.hstack([ulp(values[:, span], fmt, times) for span, fmt in self.by_output()])

    def distance(self, values: Array) -> Array:
        """From the actual outputs. NaN and Inf count as one, since which appears depends on a kernel's details."""
        gap = np.abs(self.actual - values)
        if np.isfinite(gap).all() and not self.problem.precision.saturates:
            return gap
        rounded = self.rounded(values)
        agree = ~(np.isfinite(self.actual) | np.isfinite(rounded))
        if self.problem.precision.saturates:
            agree |= (self.actual == rounded) & ~(np.abs(values - rounded) <= self.cast_error(rounded))
        return np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))

    def allowance(self, values: Array, bound: Array) -> Array:
        return self.cast_error(np.abs(values) + bound) + bound

    def within(self, values: Array, bound: Array) -> Array:
        gap = self.distance(values)
        return (gap <= self.allowance(values, bound)) & (gap < np.inf)

    @cached_property
    def expected(self) -> Array:
        return self.evaluate()

    @cached_property
    def bound(self) -> Array:
        return self.budget(measured=True)

    @cached_property
    def arithmetic_bound(self) -> Array:
        """The bound without the roundings to the case's dtype that a sound kernel may make on the way."""
        return self.budget(storage=FLOAT32)

    @cached_property
    def grain(self) -> Array:
        """What the final cast may have lost in each actual value."""
        return self.cast_error(np.nan_to_num(self.actual, posinf=0, neginf=0))

    @cached_property
    def error(self) -> Array:
        return self.distance(self.expected)

    @cached_property
    def allowed(self) -> Array:
        return self.allowance(self.expected, self.bound)

    @cached_property
    def suspects(self) -> Array:
        """The elements that no sound arithmetic explains, whatever the case's tolerance."""
        return (self.error > self.allowed) | (self.error == np.inf)

    @property
    def wrong_outputs(self) -> set[str]:
        return {name for name, span in self.spans.items() if self.suspects[:, span].any()}

    def take(self, lines: Array) -> "Excerpt":
        if len(lines) == self.lines:
            return self
        inputs = tuple(each[lines] if cut else each for each, cut in zip(self.inputs, self.is_per_line, strict=True))
        part = replace(
            self, inputs=inputs, actual=self.actual[lines], places=self.places[lines], inherited=self.inherited[lines]
        )
        vars(part).update(expected=self.expected[lines], bound=self.bound[lines])
        return part

    def without(self, elements: Array) -> "Excerpt":
        """With nothing asked of these elements."""
        part = replace(self, inherited=np.where(elements, np.inf, self.inherited))
        vars(part).update(
            actual=np.where(elements, self.rounded(self.expected), self.actual),
            expected=self.expected,
            bound=np.where(elements, np.inf, self.bound),
        )
        return part

    def worst_lines(self, elements: int, most: int) -> Array:
        """The lines with the most suspects, in order: at least one, and about this many input elements."""
        count = min(most, max(1, elements * self.lines // max(each.size for each in self.inputs)))
        return np.sort(np.argsort(-self.suspects.sum(axis=1), kind="stable")[:count])

    def share_text(self, matched: Array) -> str:
        whole = sum(int(np.prod(self.problem.slots[name].shape)) for name in self.widths)
        percent = np.floor(1000 * matched.mean()) / 10
        return f"{percent:g}% of " + ("elements" if matched.size == whole else f"{matched.size} sampled elements")

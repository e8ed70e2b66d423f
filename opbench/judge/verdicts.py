"""Judging a kernel's outputs against the reference, block by block."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import FP22, Array, exact, format_of, store, widen
from opbench.formula import reference
from opbench.formula.budget.bounded import Bound, Look
from opbench.formula.operator import Problem
from opbench.formula.points import without_points
from opbench.formula.precision import Kept
from opbench.formula.reference import Block, Piece, Reference
from opbench.formula.trace import graph_of
from opbench.judge.results import OutputResult
from opbench.judge.rules import Auto, Rule, Tolerance, Totals
from opbench.judge.sample import Sample
from opbench.judge.standards import BASELINE_STANDARDS, STANDARDS, baseline_totals, rule_for, speaks_of
from opbench.judge.tally import Marks, Tally, leak_warning, mark, merge_totals, output_result, tally, zeros_would_pass

Result = TypeVar("Result")
Visit = Callable[[Piece, Sample, Marks], Result]
# An error of this share of every value is no rounding, and a budget that admits it is worth a warning.
GROSS = 0.05
# From this size on, a failure that a second look confirms in its worst block gets none in the others.
_LARGE = 1 << 21
# No second look at float32 sums widens a budget this many times.
_SAFE_MARGIN = 8


@dataclass(frozen=True)
class Verdict:
    outputs: tuple[OutputResult, ...]
    warnings: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


class _Judged(NamedTuple):
    piece: Piece
    sample: Sample
    marks: Marks


@dataclass
class Comparison:
    """Actual outputs, stored as declared, beside their problem and each one's tolerance."""

    problem: Problem
    actual: Mapping[str, Array]
    tolerances: Mapping[str, Tolerance]
    # Named standards to judge by as well, without gating on them.
    also: Collection[str] = ()
    # Judge only every so many blocks.
    stride: int = 1
    _baselines: dict[bool, dict[str, Array]] = field(init=False, default_factory=dict)

    @cached_property
    def reference(self) -> Reference:
        with_budget = any(self.tolerances[name].name == "auto" for name in self.actual)
        return Reference.of(self.problem, self.actual, with_budget=with_budget, stride=self.stride)

    def _baseline_totals(self, is_eager: bool) -> dict[str, Totals]:
        """Of the formula in the compute dtype, or with every step stored, as eager PyTorch runs it."""
        problem = self.problem
        if is_eager:
            outputs = reference.untiled(problem, replace(problem.precision, intermediates=Kept.STORAGE))
        else:
            outputs = reference.untiled(problem, problem.precision, without_points(graph_of(problem)))
        self._baselines[is_eager] = outputs
        totals: dict[str, Totals] = defaultdict(dict)
        plain = Reference.of(
            problem, [name for name in self.actual if problem.slots[name].format.is_float], with_budget=False
        )
        for name, more in plain.each(lambda piece: (piece.name, baseline_totals(self._sample(piece, outputs)))):
            merge_totals(totals[name], more)
        return totals

    @cached_property
    def _rules(self) -> dict[str, dict[str, Rule]]:
        """For each output, its own rule under "" and the other standards under their names."""
        problem, op = self.problem, self.problem.op
        used = {*self.also, *(self.tolerances[name].name for name in self.actual)} & set(BASELINE_STANDARDS)
        totals = {is_eager: self._baseline_totals(is_eager) for is_eager in {name == "flash-2x" for name in used}}
        rules: dict[str, dict[str, Rule]] = {name: {} for name in self.actual}
        for name in self.actual:
            length, fmt = op.reduce_length(name, problem.shape, problem.attributes), problem.slots[name].format
            others = {standard: Tolerance(standard) for standard in self.also if speaks_of(standard, fmt)}
            for key, each in {"": self.tolerances[name], **others}.items():
                baseline = totals[each.name == "flash-2x"][name] if each.name in used else None
                rules[name][key] = rule_for(
                    each, fmt, length, baseline, is_gradient=op.is_gradient, equal_nan=op.nan_is_expected
                )
        return rules

    def rule(self, name: str) -> Rule:
        return self._rules[name][""]

    def _block(self, piece: Piece, tensors: Mapping[str, Array]) -> Array:
        return exact(self.reference.view(piece.name, tensors[piece.name])[piece.index])

    def _sample(self, piece: Piece, tensors: Mapping[str, Array]) -> Sample:
        precision, fmt = self.problem.precision, self.problem.slots[piece.name].format
        actual, expected = self._block(piece, tensors), piece.expected
        if piece.admits is not None:
            expected = np.where(piece.admits(actual.astype(np.int64)), actual, expected)
        if not fmt.is_integer:
            expected = expected.astype(np.float64, copy=False)
        elif expected.dtype.kind != "f":
            # An integer too large for its dtype wraps around.
            expected = exact(store(expected, fmt, saturate=precision.saturates))
        return Sample(actual, expected, fmt, precision, piece.bound)

    def _marked(self, piece: Piece) -> _Judged:
        sample = self._sample(piece, self.actual)
        sample.baseline = self._block(piece, self._baselines[False]) if False in self._baselines else None
        return _Judged(piece, sample, mark(sample, self.rule(piece.name)))

    def _judged(self, block: Block, look: Look = Look.FIRST) -> Iterator[_Judged]:
        """Only elements that fail the first look get the second, so no figure depends on their neighbours."""
        second = self.reference.second_look(block) if look is Look.SECOND else {}
        for whole in self.reference.pieces(block):
            wider = replace(whole, bound=second[whole.name]).split() if second and not whole.admits else None
            for piece in whole.split():
                judged = self._marked(piece)
                bound = next(wider).bound if wider else None
                if bound is not None and self._misses(judged):
                    bound = np.where(judged.marks.share > 1, np.maximum(bound, piece.bound), piece.bound)
                    judged = self._marked(replace(piece, bound=bound))
                yield judged

    def _misses(self, judged: _Judged) -> int:
        """How many elements a second look might pass."""
        is_open = judged.marks.peak > 1 and isinstance(self.rule(judged.piece.name), Auto)
        return int(np.count_nonzero(judged.marks.share > 1)) if is_open else 0

    def _visited(self, visit: Visit[Result], look: Look, block: Block) -> tuple[Block, int, list[Result]]:
        counted = [(self._misses(judged), visit(*judged)) for judged in self._judged(block, look)]
        return block, sum(misses for misses, _ in counted), [result for _, result in counted]

    def visit(self, visit: Visit[Result]) -> Iterator[Result]:
        """Call `visit`, on threads, with each piece of each output under its own tolerance. It may be called twice."""
        failing = []
        for outcome in self.reference.map(partial(self._visited, visit, Look.FIRST)) if self._rules else ():
            if outcome[1]:
                failing.append(outcome)
            else:
                yield from outcome[2]
        is_large = sum(each.size for each in self.actual.values()) >= _LARGE
        if is_large and len(failing) > 2 and not any(self.rule(name).ratio for name in self.actual):
            worst, misses, _ = max(failing, key=lambda outcome: outcome[1])
            ((_, remaining, _),) = self.reference.map(partial(self._visited, _nothing, Look.SECOND), [worst])
            if remaining >= 0.9 * misses:
                yield from (result for _, _, results in failing for result in results)
                return
        again = [block for block, _, _ in failing]
        for _, _, results in self.reference.map(partial(self._visited, visit, Look.SECOND), again):
            yield from results

    def _tallies(self, piece: Piece, sample: Sample, own: Marks) -> tuple[str, dict[str, Tally]]:
        locate = partial(self.reference.place, piece)
        rules = self._rules[piece.name].items()
        tallies = {key: tally(sample, rule, mark(sample, rule) if key else own, locate) for key, rule in rules}
        return piece.name, tallies

    def passes(self) -> bool:
        """The verdict alone, which stops at the first block that settles it."""
        if not all(type(self.rule(name)) is Auto and not self.rule(name).ratio for name in self.actual):
            return all(output.passed for output in self._results()[0])
        first, second = (partial(self._visited, _nothing, look) for look in (Look.FIRST, Look.SECOND))
        failing = (block for block, misses, _ in self.reference.map(first) if misses)
        return not any(misses for block in failing for _, misses, _ in self.reference.map(second, [block]))

    def _results(self) -> tuple[tuple[OutputResult, ...], dict[str, dict[str, Tally]]]:
        wholes: dict[str, dict[str, Tally]] = {name: defaultdict(Tally) for name in self.actual}
        for name, tallies in self.visit(self._tallies):
            for key, each in tallies.items():
                wholes[name][key].merge(each)
        return tuple(self._result(name, wholes[name]) for name in self.actual), wholes

    def _result(self, name: str, wholes: dict[str, Tally]) -> OutputResult:
        slot = self.problem.slots[name]
        standards = {key: rule.passes(wholes[key].totals) for key, rule in self._rules[name].items() if key} or None

        def unravel(place: int) -> tuple[int, ...]:
            return tuple(map(int, np.unravel_index(place, slot.shape))) if all(slot.shape) else ()

        return output_result(
            name, slot.format, self.tolerances[name].name, self.rule(name), wholes[""], unravel, standards
        )

    def verdict(self) -> Verdict:
        results, wholes = self._results()
        filled = tuple(result for result in results if result.size)
        warnings = list(self._warnings(filled, {name: wholes[name][""].totals for name in wholes}))
        for result in filled:
            for key, passed in (result.standards or {}).items():
                shown = replace(result, passed=passed, tolerance={"name": key})
                warnings += leak_warning(shown, wholes[result.name][key].totals)
        return Verdict(results, tuple(dict.fromkeys(warnings)))

    def _weak_signals(self, signals: dict[str, float]) -> dict[str, float]:
        """The outputs whose budget is a gross share of every value, each with its largest value over its bound."""
        precision = self.problem.precision
        is_wide = precision.compute.holds(FP22) and precision.accumulate.holds(FP22)
        enough = _SAFE_MARGIN / GROSS if is_wide else np.inf
        weak = {name: 0.0 for name, signal in signals.items() if isinstance(self.rule(name), Auto) and signal < enough}

        def widest(block: Block) -> dict[str, float]:
            second = self.reference.second_look(block)
            pieces = [piece for piece in self.reference.pieces(block) if piece.name in second]
            return {p.name: _signal(p.expected, np.maximum(p.bound, second[p.name])) for p in pieces}

        for block in self.reference.blocks() if weak else ():
            for found in self.reference.map(widest, [block]) if weak.keys() & self.reference.names(block) else ():
                weak = {
                    name: most for name, so_far in weak.items() if (most := max(so_far, found.get(name, 0))) < 1 / GROSS
                }
        return weak

    def _warnings(self, results: tuple[OutputResult, ...], totals: dict[str, Totals]) -> Iterator[str]:
        # These are about a pass that means little.
        passed = all(result.passed for result in results)
        weak = self._weak_signals(
            {result.name: totals[result.name].get("max_signal", 0.0) for result in results if passed}
        )
        is_vacuous = [zeros_would_pass(self.rule(r.name), totals[r.name]) or weak.get(r.name, 2) <= 1 for r in results]
        if passed and results and all(is_vacuous) and all(each.size for each in self.problem.inputs.values()):
            weak = {}
            yield "zeros in every output would pass, so this case tests nothing"
        for result in results:
            figures = totals[result.name]
            if passed and (count := int(figures.get("unbounded", 0))):
                yield f"{count} elements of {result.name} are too ill-conditioned to bound; anything but NaN passes"
            # An output that is zero on paper has no error that is a share of it.
            elif weak.get(result.name, 0) > 1e-4:
                yield f"the budget of {result.name} is so wide that a {GROSS:.0%} error in every element would pass"
            if (count := int(figures.get("special_expected", 0))) and self._has_unasked_specials(result.name):
                yield f"{count} expected values of {result.name} are NaN or Inf although every input is finite"
            yield from leak_warning(result, figures)

    def _has_unasked_specials(self, name: str) -> bool:
        return all(map(_is_finite, self.problem.inputs.values())) and not self.reference.chooses_special(name)


def _nothing(*judged: object) -> None:
    return None


def _signal(expected: Array, bound: Bound) -> float:
    """The largest ratio of a finite expected value to its bound."""
    ratios = np.abs(expected, dtype=np.float64) / bound
    return float(np.max(ratios, where=np.isfinite(expected) & ~np.isnan(ratios), initial=0))


def _is_finite(stored: Array) -> bool:
    flat = stored.reshape(-1)
    spans = blocks.spans(flat.size, blocks.BLOCK_ELEMENTS) if format_of(stored).is_float else []
    return all(np.isfinite(widen(flat[span], np.float64)).all() for span in spans)


def judge(
    problem: Problem,
    actual: Mapping[str, Array],
    tolerances: Mapping[str, Tolerance],
    all_standards: bool = False,
) -> Verdict:
    return Comparison(problem, actual, tolerances, STANDARDS if all_standards else ()).verdict()

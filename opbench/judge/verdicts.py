"""Judging a kernel's outputs against the reference, block by block."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from opbench.arrays import blocks
from opbench.arrays.formats import Array, widen
from opbench.formula import reference
from opbench.formula.operator import Problem
from opbench.formula.precision import Kept, Overflow, Rounding
from opbench.judge.results import OutputResult
from opbench.judge.rules import Auto, Rule, Tolerance, Totals
from opbench.judge.sample import Sample
from opbench.judge.standards import BASELINE_STANDARDS, STANDARDS, baseline_totals, rule_for
from opbench.judge.tally import (
    Marks,
    Tally,
    leak_warning,
    mark,
    merge_totals,
    output_result,
    tally,
    zeros_would_pass,
)
from opbench.sim.arithmetic import Arithmetic


@dataclass(frozen=True)
class Verdict:
    outputs: tuple[OutputResult, ...]
    warnings: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


@dataclass
class Comparison:
    """Actual outputs, stored as declared, beside their problem and each one's tolerance."""

    problem: Problem
    actual: Mapping[str, Array]
    tolerances: Mapping[str, Tolerance]
    # Named standards to judge by as well, without gating on them.
    also: Collection[str] = ()
    _baseline: dict[str, Array] = field(init=False, default_factory=dict)
    _rules: dict[str, dict[str, Rule]] = field(init=False)

    def __post_init__(self) -> None:
        problem = self.problem
        totals: dict[str, Totals] = defaultdict(dict)
        if {*self.also, *(self.tolerances[name].name for name in self.actual)} & set(BASELINE_STANDARDS):
            self._baseline = reference.untiled(problem, Arithmetic(problem.precision, problem.dtype))
            survey = reference.visit_expected(
                problem,
                self.actual,
                lambda piece: (piece.name, baseline_totals(self._sample(piece, self._baseline))),
                with_budget=False,
            )
            for name, more in survey:
                merge_totals(totals[name], more)
        self._rules = {}
        for name in self.actual:
            length = problem.op.reduce_length(name, problem.shape, problem.attributes)
            stated = {"": self.tolerances[name], **{standard: Tolerance(standard) for standard in self.also}}
            fmt = problem.slots[name].format
            self._rules[name] = {key: rule_for(each, fmt, length, totals[name]) for key, each in stated.items()}

    def rule(self, name: str) -> Rule:
        return self._rules[name][""]

    def _block(self, piece: reference.Piece, tensors: Mapping[str, Array]) -> Array:
        view = np.atleast_1d(self.problem.partition.view(piece.name, tensors[piece.name]))
        return widen(view[piece.index], np.float64)

    def _sample(self, piece: reference.Piece, tensors: Mapping[str, Array]) -> Sample:
        fmt = self.problem.slots[piece.name].format
        return Sample(self._block(piece, tensors), piece.expected, fmt, self.problem.precision)

    def marked(self, piece: reference.Piece) -> tuple[Sample, Marks]:
        """One block under its output's own tolerance."""
        sample, rule = self._sample(piece, self.actual), self.rule(piece.name)
        sample.baseline = self._block(piece, self._baseline) if self._baseline else None
        if not isinstance(rule, Auto):
            return sample, mark(sample, rule)
        sample.bound = piece.values.error
        marks = mark(sample, rule)
        if marks.peak > 1:
            # Only rows that fail get the measured bound, so no figure depends on their neighbours in a block.
            failed = marks.share > 1
            rows = failed.any(axis=-1, keepdims=True) if failed.ndim > 1 or not piece.index else failed
            sample.bound = np.where(rows, piece.remeasured().error, sample.bound)
            marks = mark(sample, rule)
        return sample, marks

    @property
    def needs_budget(self) -> bool:
        return any(isinstance(self.rule(name), Auto) for name in self.actual)

    def _tallies(self, piece: reference.Piece) -> tuple[str, dict[str, Tally]]:
        sample, own = self.marked(piece)
        locate = partial(self.problem.partition.place, piece.name, piece.index, sample.actual.shape)
        rules = self._rules[piece.name].items()
        return piece.name, {key: tally(sample, rule, mark(sample, rule) if key else own, locate) for key, rule in rules}

    def _visit(self) -> Iterator[tuple[str, dict[str, Tally]]]:
        return reference.visit_expected(self.problem, self.actual, self._tallies, with_budget=self.needs_budget)

    def passes(self) -> bool:
        """The verdict alone, which stops at the first block that settles it."""
        wholes: dict[str, Tally] = defaultdict(Tally)
        for name, tallies in self._visit():
            wholes[name].merge(tallies[""])
            if isinstance(self.rule(name), Auto) and not self.rule(name).ratio and tallies[""].used > 1:
                return False
        return all(self.rule(name).passes(whole.totals) for name, whole in wholes.items())

    def verdict(self) -> Verdict:
        wholes: dict[str, dict[str, Tally]] = {name: defaultdict(Tally) for name in self.actual}
        for name, tallies in self._visit():
            for key, each in tallies.items():
                wholes[name][key].merge(each)
        results = tuple(self._result(name, wholes[name]) for name in self.actual)
        warnings = list(self._warnings(results, {name: wholes[name][""].totals for name in wholes}))
        for result in results:
            for key, passed in (result.standards or {}).items():
                shown = replace(result, passed=passed, tolerance={"name": key})
                warnings += leak_warning(shown, wholes[result.name][key].totals)
        return Verdict(results, tuple(dict.fromkeys(warnings)))

    def _result(self, name: str, wholes: dict[str, Tally]) -> OutputResult:
        standards = {key: self._rules[name][key].passes(wholes[key].totals) for key in self.also} or None
        fmt, unravel = self.problem.slots[name].format, partial(self.problem.partition.unravel, name)
        return output_result(name, fmt, self.tolerances[name].name, self.rule(name), wholes[""], unravel, standards)

    def _zeros_would_pass(self, totals: dict[str, Totals]) -> bool:
        if all(zeros_would_pass(self.rule(name), totals[name]) for name in totals):
            return True
        if not self.needs_budget or self.problem.precision.accumulate.itemsize > 2:
            return False
        # Only failing rows get the measured bound, which for a 16-bit sum may exceed the signal. So try zeros.
        zeros = {name: np.zeros(tensor.shape, tensor.dtype) for name, tensor in self.actual.items()}
        return Comparison(self.problem, zeros, self.tolerances).passes()

    def _warnings(self, results: tuple[OutputResult, ...], totals: dict[str, Totals]) -> Iterator[str]:
        # These two are about a pass that means little.
        passed = all(result.passed for result in results)
        if passed and self._zeros_would_pass(totals):
            yield "zeros in every output would pass, so this case tests nothing"
        for result in results:
            figures = totals[result.name]
            if passed and (count := int(figures.get("unbounded", 0))):
                yield f"{count} elements of {result.name} are too ill-conditioned to bound; anything but NaN passes"
            if (count := int(figures.get("special_expected", 0))) and all(
                map(_is_finite, self.problem.inputs.values())
            ):
                yield f"{count} expected values of {result.name} are NaN or Inf although every input is finite"
            yield from leak_warning(result, figures)


def _is_finite(stored: Array) -> bool:
    flat = stored.reshape(-1)
    return all(np.isfinite(widen(flat[span])).all() for span in blocks.spans(flat.size, blocks.BLOCK_ELEMENTS))


def judge(
    problem: Problem,
    actual: Mapping[str, Array],
    tolerances: Mapping[str, Tolerance],
    all_standards: bool = False,
) -> Verdict:
    return Comparison(problem, actual, tolerances, STANDARDS if all_standards else ()).verdict()


def passing_precision(problem: Problem, actual: Mapping[str, Array], tolerances: Mapping[str, Tolerance]) -> str:
    """The mildest change of `precision`, as YAML, under which outputs that fail `auto` would pass, or ""."""
    precision = problem.precision
    narrow = problem.dtype if problem.dtype.itemsize == 2 else None
    candidates = {
        "overflow: saturate": replace(precision, overflow=Overflow.SATURATE),
        "statistics: storage": replace(precision, statistics=Kept.STORAGE),
        "rounding: truncate": replace(precision, rounding=Rounding.TRUNCATE),
    }
    if narrow is not None:
        candidates[f"accumulate: {narrow.name}"] = replace(precision, accumulate=narrow)
        candidates[f"compute: {narrow.name}"] = replace(precision, compute=narrow, accumulate=narrow)
    for text, candidate in candidates.items():
        changed = Comparison(replace(problem, precision=candidate), actual, tolerances)
        # A precision so loose that it would pass zeros explains nothing.
        if candidate != precision and changed.passes() and not changed.verdict().warnings:
            return f"precision: {{{text}}}"
    return ""

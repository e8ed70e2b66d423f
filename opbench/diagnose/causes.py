"""Naming the likely causes of a failure. docs/causes.md says how each is recognised."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import numpy as np

from opbench.arrays.formats import Array, widen
from opbench.cases.case import Case
from opbench.diagnose import matching
from opbench.diagnose.achievable import too_tight
from opbench.diagnose.excerpt import Excerpt
from opbench.diagnose.rounded_sums import rounded_sums
from opbench.diagnose.sampling import RowSample, column_excerpt, row_excerpt, sample_rows
from opbench.diagnose.scans import scan_faults
from opbench.diagnose.unwritten import all_zeros, blank_tails, dropped_tails
from opbench.errors import CaseError, Declined
from opbench.formula import reference
from opbench.formula.operator import Problem
from opbench.judge.results import Cause, OutputResult
from opbench.sim import faults
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.simulator import simulate

# The most elements of a case that is simulated again, whole, with a fault planted.
_SMALL = 1 << 18
_GROSS_ULP = 16


def find_causes(
    case: Case, problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult]
) -> tuple[Cause, ...]:
    """The faults that reproduce a failing case's outputs, best first. Empty when none does."""
    found: list[Cause] = []
    tight = None
    # A verdict must outlive its diagnosis, and a user's formula may raise anything on these arrays.
    with np.errstate(all="ignore"):
        with suppress(Exception):
            tight = too_tight(case, problem, actual, outputs)
        with suppress(Exception):
            found = [] if tight and tight[1] else find_faults(case, problem, actual, outputs)
    return (*found, tight[0]) if tight else tuple(found)


def find_faults(
    case: Case, problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult]
) -> list[Cause]:
    failed = [output.name for output in outputs if not output.passed]
    blank = all_zeros(actual, outputs)
    zeros = [Cause("zeros", f"every element of {', '.join(blank)} is zero")] if blank else []
    only_zeros = zeros if blank == failed else []
    sample = sample_rows(problem, actual, outputs)
    if sample is None:
        return only_zeros
    if sample.actual and (rows := row_excerpt(problem, sample)).suspects.any():
        if _overflows_anyway(sample.problem, rows):
            return []
        if only_zeros or rows.wrong_outputs <= set(blank):
            # An overflow, or padding that swamps a row, can also leave nothing but zeros.
            return zeros + matching.best_matches(rows, matching.wrong_formulas(rows))
        if matching.has_narrow_inputs(rows):
            return []
        formulas = cache(
            lambda: matching.best_matches(rows, chain(matching.wrong_formulas(rows), matching.exchanges(rows)))
        )
        # Sums over wrong rows are wrong too, so the rows decide if they can.
        return _first(
            # An overflow may happen to fall in the tail, and a formula that predicts its place says more.
            lambda: formulas() if np.isnan(rows.actual).any() else [],
            lambda: dropped_tails(rows, actual, blank, anything=False),
            lambda: matching.truncation(rows),
            formulas,
            lambda: scan_faults(rows),
            lambda: _short_sums(rows, actual),
            lambda: dropped_tails(rows, actual, blank, anything=True),
            lambda: rounded_sums(rows),
            *(
                partial(_planted, case, sample.problem, rows, name)
                for name in ("narrow-accumulator", "truncating-cast")
            ),
            lambda: _stalled_sum(problem, actual, outputs, sample),
        )
    if only_zeros or not any(tensor.summed and tensor.name in failed for tensor in problem.op.outputs):
        return only_zeros
    columns = column_excerpt(problem, actual, outputs, sample)
    if columns.wrong_outputs <= set(blank):
        return zeros if columns.wrong_outputs else []
    return _first(
        lambda: dropped_tails(columns, actual, blank, anything=False),
        lambda: matching.truncation(columns),
        lambda: matching.best_matches(columns, matching.exchanges(columns)),
        lambda: _short_sums(columns, actual),
        lambda: dropped_tails(columns, actual, blank, anything=True),
        lambda: rounded_sums(columns),
        lambda: matching.wrong_terms(columns),
        lambda: _planted(case, problem, columns, "narrow-carry") if np.prod(problem.shape) <= _SMALL else [],
    )


def _overflows_anyway(problem: Problem, rows: Excerpt) -> bool:
    """Whether the formula itself, in the compute dtype, is wrong on the suspects. Any narrower format would be too."""
    plain = _matrix(rows, reference.untiled(problem, Arithmetic(problem.precision, problem.dtype)))
    is_wrong = replace(rows, actual=plain).distance(rows.expected) > rows.allowed
    return bool(is_wrong[rows.suspects].mean() > 0.9)


def _first(*searches: Callable[[], list[Cause]]) -> list[Cause]:
    """Searches that fit fewer parameters come first, and one that finds something ends the rest."""
    return next(filter(None, (search() for search in searches)), [])


def _short_sums(excerpt: Excerpt, actual: Mapping[str, Array]) -> list[Cause]:
    """A loop that stops at the last whole tile may leave the tail out of the sums and out of the stores."""
    if (unwritten := blank_tails(excerpt, actual)).any():
        excerpt = excerpt.without(unwritten)
    found = matching.best_matches(excerpt, matching.short_sums(excerpt)) if excerpt.suspects.any() else []
    return [Cause(each.name, each.evidence + ", but for an unwritten tail" * bool(unwritten.any())) for each in found]


def _stalled_sum(
    problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult], sample: RowSample
) -> list[Cause]:
    """A sum over rows that is grossly wrong in its own way, beside other errors that have no name."""
    summed = {tensor.name for tensor in problem.op.outputs if tensor.summed}
    gross = [each for each in outputs if each.name in summed and not each.passed and each.max_ulp > _GROSS_ULP]
    for name in (each.name for each in gross):
        columns = column_excerpt(problem, {name: actual[name]}, outputs, sample)
        for cause in rounded_sums(columns) if columns.suspects.mean() > 0.5 else ():
            return [Cause(cause.name, f"{name} {cause.evidence}; that does not explain the other outputs")]
    return []


def _planted(case: Case, problem: Problem, excerpt: Excerpt, name: str) -> list[Cause]:
    """The chip's own algorithm with this fault, whose order a port of it would share."""
    try:
        same = excerpt.distance(_matrix(excerpt, faults.simulate_fault(name, problem, case.machine).outputs)) == 0
        if not same.all() or len(np.unique(excerpt.expected[excerpt.suspects])) < 3:
            return []
        # A fault that changes nothing here, such as a truncating cast in float32, explains nothing.
        if not excerpt.distance(_matrix(excerpt, simulate(problem, case.machine).outputs)).any():
            return []
    except (Declined, CaseError):
        return []
    return [Cause(name, f"equals the simulated kernel with this fault on {excerpt.share_text(same)}")]


def _matrix(excerpt: Excerpt, outputs: Mapping[str, Array]) -> Array:
    lines = slice(None) if excerpt.noun == "rows" else excerpt.places[:, 0]
    return np.hstack([widen(outputs[each][lines].reshape(excerpt.lines, -1), np.float64) for each in excerpt.widths])

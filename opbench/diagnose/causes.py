"""Naming the likely causes of a failure. docs/causes.md says how each is recognised."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from opbench import faults
from opbench.cases.case import Case
from opbench.diagnose import matching
from opbench.diagnose.achievable import too_tight
from opbench.diagnose.excerpt import Excerpt
from opbench.diagnose.rounded_sums import rounded_sums
from opbench.diagnose.sampling import RowSample, column_excerpt, row_excerpt, sample_rows
from opbench.diagnose.scans import scan_faults
from opbench.diagnose.unwritten import all_zeros, dropped_tails
from opbench.errors import CaseError, Declined
from opbench.formats import Array, widen
from opbench.ops.mistakes import narrow_formats
from opbench.ops.spec import Problem
from opbench.results import Cause, OutputResult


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
    if failed and blank == failed:
        return zeros
    sample = sample_rows(problem, actual, outputs)
    if sample is None:
        return []
    if sample.actual and (rows := row_excerpt(problem, sample)).suspects.any():
        # Sums over wrong rows are wrong too, so the rows alone decide.
        return _first(
            lambda: dropped_tails(rows, actual, blank),
            lambda: matching.truncation(rows),
            lambda: matching.best_matches(rows, chain(matching.wrong_formulas(rows), matching.exchanges(rows))),
            lambda: matching.best_matches(rows, matching.short_sums(rows)),
            lambda: scan_faults(rows),
            lambda: rounded_sums(rows),
            lambda: _narrow_simulation(case, sample, rows),
        )
    if not any(tensor.summed and tensor.name in failed for tensor in problem.op.outputs):
        return []
    columns = column_excerpt(problem, actual, outputs, sample)
    if not columns.suspects.any():
        return zeros
    return _first(
        lambda: dropped_tails(columns, actual, blank),
        lambda: matching.truncation(columns),
        lambda: matching.best_matches(columns, chain(matching.exchanges(columns), matching.short_sums(columns))),
        lambda: rounded_sums(columns),
        lambda: matching.wrong_terms(columns),
    )


def _first(*searches: Callable[[], list[Cause]]) -> list[Cause]:
    """Searches that fit fewer parameters come first, and one that finds something ends the rest."""
    return next(filter(None, (search() for search in searches)), [])


def _narrow_simulation(case: Case, sample: RowSample, rows: Excerpt) -> list[Cause]:
    """The chip's own algorithm with a 16-bit accumulator, which a port of it would share."""
    try:
        outputs = faults.simulate_fault("narrow-accumulator", sample.problem, case.machine).outputs
    except (Declined, CaseError):
        return []
    values = np.hstack([widen(outputs[name].reshape(rows.lines, -1), np.float64) for name in rows.widths])
    same = rows.distance(values) == 0
    if same.mean() < matching.NEARLY_ALL or same[rows.suspects].mean() < matching.NEARLY_ALL:
        return []
    fmt = narrow_formats(sample.problem)[0].name
    return [Cause("narrow-accumulator", f"equals the simulated kernel with {fmt} sums on {rows.share_text(same)}")]

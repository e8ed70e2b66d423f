"""Naming the likely causes of a failure."""

from collections.abc import Mapping, Sequence

from opbench.cases.case import Case
from opbench.formats import Array, widen
from opbench.ops.spec import Problem
from opbench.results import Cause, OutputResult


def find_causes(
    case: Case, problem: Problem, actual: Mapping[str, Array], outputs: Sequence[OutputResult]
) -> tuple[Cause, ...]:
    """The faults that reproduce a failing case's outputs, best first."""
    failed = [output.name for output in outputs if not output.passed]
    if failed and not any(widen(actual[name]).any() for name in failed):
        return (Cause("zeros", f"every element of {', '.join(failed)} is zero"),)
    return ()

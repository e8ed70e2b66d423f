"""Whether the tolerance is at fault, and one that sound kernels meet."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opbench.arrays.formats import Array, widen
from opbench.cases.case import Case
from opbench.diagnose.sampling import sample_rows
from opbench.errors import CaseError, Declined
from opbench.formula import reference
from opbench.formula.operator import Problem
from opbench.judge.results import Cause, OutputResult
from opbench.judge.rules import Tolerance, round_up
from opbench.judge.verdicts import Comparison
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.simulator import simulate
from opbench.sim.tiling import Machine

# A larger case is checked on this many of its elements, unless only sums over all its rows fail.
_WHOLE = 1 << 19
# Another summation order may lose more than the simulated one.
_HEADROOM = 2

Outputs = Mapping[str, Array]


def _passes(problem: Problem, outputs: Outputs, tolerance: Tolerance | Mapping[str, Tolerance]) -> bool:
    tolerances = dict.fromkeys(outputs, tolerance) if isinstance(tolerance, Tolerance) else tolerance
    return Comparison(problem, outputs, tolerances).passes()


def _simulated(case: Case, problem: Problem) -> Outputs:
    """A kernel that keeps the case's own `precision`, whatever `sim` asks."""
    arithmetic = Arithmetic(problem.precision, problem.dtype)
    try:
        return simulate(problem, Machine(arithmetic, case.sim.settings)).outputs
    except (Declined, CaseError):
        return reference.untiled(problem, arithmetic)


def _needed_atol(problem: Problem, outputs: Outputs, rtol: float) -> float:
    def needed(piece: reference.Piece) -> float:
        block = np.atleast_1d(problem.partition.view(piece.name, outputs[piece.name]))[piece.index]
        excess = np.abs(widen(block, np.float64) - piece.expected) - rtol * np.abs(piece.expected)
        return float(np.max(excess, where=np.isfinite(excess), initial=0))

    return max(reference.visit_expected(problem, outputs, needed, with_budget=False))


def _achievable(
    problem: Problem, kernels: Sequence[Outputs], whole: tuple[Problem, Outputs] | None
) -> Tolerance | None:
    """One ULP as rtol, and an atol that covers the rest: in these kernels, and in every element of `whole`."""
    rtol = round_up(max(2 * problem.slots[name].format.unit_roundoff for name in kernels[0]))
    runs = [(problem, outputs) for outputs in kernels] + ([whole] if whole else [])
    tolerance = Tolerance("fixed", rtol, round_up(_HEADROOM * max(_needed_atol(*run, rtol) for run in runs)))
    return tolerance if all(_passes(problem, outputs, tolerance) for outputs in kernels) else None


def too_tight(
    case: Case, problem: Problem, actual: Outputs, outputs: Sequence[OutputResult]
) -> tuple[Cause, bool] | None:
    """The cause if a sound kernel fails too, and whether `actual` is within `auto`."""
    failed = [each.name for each in outputs if not each.passed and case.tolerances[each.name].name != "auto"]
    if not failed:
        return None
    scope, whole = "", None
    if math.prod(problem.shape) > _WHOLE and problem.partition.views:
        sample = sample_rows(problem, actual, outputs, _WHOLE)
        if sample is not None and any(name in sample.actual for name in failed):
            scope, whole = f" (checked on {sample.problem.shape[0]} sampled rows)", (problem, actual)
            problem, actual = sample.problem, sample.actual
    simulated = _simulated(case, problem)
    sound = {
        "the correctly rounded answer": reference.expected(problem, actual, rounded=True),
        "the sound simulated kernel": {name: simulated[name] for name in actual},
    }
    if not _passes(problem, sound["the sound simulated kernel"], Tolerance()):
        del sound["the sound simulated kernel"]  # the chip has a real loss here
    for who, each in sound.items():
        if _passes(problem, {name: each[name] for name in failed if name in each}, case.tolerances):
            continue
        is_within_auto = _passes(problem, actual, Tolerance())
        fixed = _achievable(problem, [*sound.values(), *[actual] * is_within_auto], whole if is_within_auto else None)
        advice = "tolerance: auto" + (f", or rtol={fixed.rtol:g} atol={fixed.atol:g}" if fixed else "")
        if is_within_auto:
            text = f"it and this kernel pass with {advice}{scope}"
        else:
            text = f"it passes with {advice}{scope}, but this kernel fails auto as well"
        return Cause("tolerance-too-tight", f"{who} fails this tolerance too; {text}"), is_within_auto
    return None

"""Whether the tolerance is at fault, and one that sound kernels meet."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from opbench import reference
from opbench.cases.case import Case
from opbench.diagnose.sampling import sample_rows
from opbench.errors import CaseError, Declined
from opbench.formats import Array, widen
from opbench.judge.rules import Tolerance, round_up
from opbench.machine.arithmetic import Arithmetic
from opbench.machine.tiling import Machine
from opbench.ops.spec import Problem
from opbench.results import Cause, OutputResult
from opbench.simulator import simulate
from opbench.verdicts import Comparison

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


def _achievable(problem: Problem, kernels: Sequence[Outputs]) -> Tolerance | None:
    names = list(kernels[0])
    rtol = round_up(max(2 * problem.slots[name].format.unit_roundoff for name in names))
    needed = 0.0
    for name, expected in reference.expected(problem, names).items():
        for outputs in kernels:
            excess = np.abs(widen(outputs[name], np.float64) - expected) - rtol * np.abs(expected)
            needed = max(needed, float(np.max(excess, where=np.isfinite(excess), initial=0)))
    tolerance = Tolerance("fixed", rtol, round_up(_HEADROOM * needed))
    return tolerance if all(_passes(problem, outputs, tolerance) for outputs in kernels) else None


def too_tight(
    case: Case, problem: Problem, actual: Outputs, outputs: Sequence[OutputResult]
) -> tuple[Cause, bool] | None:
    """The cause if a sound kernel fails too, and whether `actual` is within `auto`."""
    failed = [each.name for each in outputs if not each.passed and case.tolerances[each.name].name != "auto"]
    if not failed:
        return None
    scope = ""
    if math.prod(problem.shape) > _WHOLE and problem.partition.views:
        sample = sample_rows(problem, actual, outputs, _WHOLE)
        if sample is not None and any(name in sample.actual for name in failed):
            problem, actual, scope = sample.problem, sample.actual, f" on {sample.problem.shape[0]} sampled rows"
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
        fixed = _achievable(problem, [*sound.values(), *[actual] * is_within_auto])
        advice = "tolerance: auto" + (f", or rtol={fixed.rtol:g} atol={fixed.atol:g}" if fixed else "")
        if is_within_auto:
            text = f"it and this kernel pass{scope} with {advice}"
        else:
            text = f"it passes{scope} with {advice}, but this kernel fails auto as well"
        return Cause("tolerance-too-tight", f"{who} fails this tolerance too; {text}"), is_within_auto
    return None

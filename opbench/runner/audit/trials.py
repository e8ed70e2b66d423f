"""Running the sound kernel, and then each fault, through one case."""

from collections.abc import Iterable
from dataclasses import dataclass

from opbench.cases.case import Case
from opbench.cases.inputs import make_problem
from opbench.errors import CaseError, Declined, OpbenchError
from opbench.judge.verdicts import Comparison, judge
from opbench.sim.faults import simulate_fault
from opbench.sim.simulator import simulate


@dataclass(frozen=True)
class Trial:
    caught: tuple[str, ...] = ()
    too_tight: str = ""
    not_run: str = ""
    # Whether it was not run for an error, rather than for what a chip cannot do.
    is_error: bool = False
    has_warnings: bool = False


def try_faults(case: Case, faults: Iterable[str]) -> Trial:
    try:
        problem = make_problem(case)
        sound = simulate(problem, case.machine).outputs
        verdict = judge(problem, {name: sound[name] for name in case.tolerances}, case.tolerances)
        if not verdict.passed:
            reasons = (
                f"{output.name} uses {output.used:.3g} times its tolerance; {output.note}".removesuffix("; ")
                for output in verdict.outputs
                if not output.passed
            )
            return Trial(too_tight=". ".join(reasons))

        def is_caught(fault: str) -> bool:
            outputs = simulate_fault(fault, problem, case.machine).outputs
            return not Comparison(problem, {name: outputs[name] for name in case.tolerances}, case.tolerances).passes()

        return Trial(tuple(filter(is_caught, faults)), has_warnings=bool(verdict.warnings))
    except (Declined, CaseError, OpbenchError) as error:
        return Trial(not_run=str(error), is_error=not isinstance(error, Declined))


def changes_bits(fault: str, case: Case) -> bool:
    try:
        problem = make_problem(case)
        sound, faulty = simulate(problem, case.machine).outputs, simulate_fault(fault, problem, case.machine).outputs
    except (Declined, CaseError, OpbenchError):
        return False
    return any(sound[name].tobytes() != faulty[name].tobytes() for name in sound)


def why_inapplicable(fault: str, case: Case) -> str | None:
    """Why the fault is no fault in a kernel that keeps this case's promises."""
    precision = case.precision
    if fault == "truncating-cast":
        if precision.truncates:
            return "the cases promise truncation"
        if all(case.slots[name].format.holds(precision.compute) for name in case.tolerances):
            return "no output is narrower than the compute dtype, so there is no final cast"
    if fault in ("narrow-accumulator", "narrow-carry") and precision.accumulate.itemsize == 2:
        return "the cases promise a 16-bit accumulator"
    if fault == "narrow-squares" and precision.compute.itemsize == 2:
        return "the cases promise 16-bit arithmetic"
    return None

"""False alarms and missed faults of `auto` and each standard on the core cases: python -m scripts.compare_standards

The attention cases with windows and soft caps are added, since some faults show only there. Quantize is left out,
since most standards say nothing of float8.
"""

from collections import Counter, defaultdict

from opbench import ops
from opbench.arrays import blocks
from opbench.cases.inputs import make_problem
from opbench.judge.standards import STANDARDS
from opbench.runner.local import map_cases
from tests.kernels import FAULTY, SOUND, UNLISTED
from tests.support import verdict_of
from tests.trials import exposing_cases

RULES = ("auto", *STANDARDS)
KERNELS = [*SOUND, *FAULTY, *UNLISTED]


def failing_rules(case):
    """For each kernel that can run the case, the rules that fail it."""
    problem, failing = make_problem(case), {}
    for number, kernel in enumerate(KERNELS):
        if kernel.fits(case):
            outputs = verdict_of(kernel.function, case, problem, all_standards=True).outputs
            verdicts = [{"auto": output.passed, **output.standards} for output in outputs]
            failing[number] = {rule for rule in RULES if not all(verdict[rule] for verdict in verdicts)}
    return failing


def main():
    cases = [case for op in ops.builtin_names() if op != "quantize" for case in exposing_cases(op)]
    alarms, sound_runs = Counter(), 0
    failed_by = defaultdict(set)
    for case, failing in zip(cases, map_cases(failing_rules, cases, 1, blocks.usable_cores(), 30), strict=True):
        for number, rules in failing.items():
            failed_by[number, case.dtype.name] |= rules
            if KERNELS[number].fault is None:
                sound_runs += 1
                alarms.update(rules)
                if "auto" in rules:
                    print(f"false alarm: {case.id} {KERNELS[number].name}")
    sound = [rules for (number, _), rules in failed_by.items() if KERNELS[number].fault is None]
    faulty = {key: rules for key, rules in failed_by.items() if KERNELS[key[0]].fault is not None}
    for (number, dtype), rules in faulty.items():
        if "auto" not in rules:
            print(f"missed by auto: {KERNELS[number].op} {KERNELS[number].name} {dtype}")
    print(
        f"\n| Tolerance | False alarms in {sound_runs:,} runs | Sound kernels rejected, of {len(sound)} "
        f"| Faulty kernels missed, of {len(faulty)} |\n|---|---|---|---|"
    )
    for rule in RULES:
        rejected, missed = sum(rule in rules for rules in sound), sum(rule not in rules for rules in faulty.values())
        print(f"| `{rule}` | {alarms[rule]:,} | {rejected} | {missed} |")


if __name__ == "__main__":
    main()

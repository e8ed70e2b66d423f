"""Finding cases that catch the faults which a suite lets through."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from opbench.cases.case import Case
from opbench.cases.load import cases_from
from opbench.cases.override import ToleranceOverride
from opbench.cases.select import Selection, load_suite
from opbench.cases.shipped import shipped_cases
from opbench.cases.write import to_mapping, to_yaml
from opbench.errors import OpbenchError
from opbench.formula.operator import Operator
from opbench.runner.audit.trials import try_faults

# A case as it would be written, and as it loads.
Candidate = tuple[dict[str, Any], Case]


def _mappings(model: Case) -> Iterator[dict[str, Any]]:
    """The shipped core cases of the operator. For a user's operator, their own case, then ragged ones like it."""
    if model.op.is_builtin:
        shipped = load_suite(Selection([shipped_cases() / f"{model.op.name}.yaml"], tags=["core"])).cases
        for case in shipped:
            if case.dtype == model.dtype and all(source.layout == "contiguous" for source in case.inputs.values()):
                yield to_mapping(case)
        return
    own = {key: value for key, value in to_mapping(model).items() if key not in ("inputs", "outputs", "sim")}
    own = {key: value for key, value in own.items() if key not in ("rtol", "atol", "mismatch_ratio")}
    yield own
    for extra in (1, 2, 37, 38):
        yield own | {"shape": [size + extra for size in model.shape]}
        yield own | {"shape": [*model.shape[:-1], model.shape[-1] + extra]}


def _loaded(mapping: dict[str, Any], op: Operator) -> Case:
    return cases_from(mapping, {} if op.is_builtin else {op.name: op})[0]


def candidates_like(model: Case, override: ToleranceOverride, tags: Sequence[str]) -> list[Candidate]:
    """Cases that might be suggested. `model` is one of the user's."""
    shared = {"tolerance": "auto", "precision": dict(model.stated_precision), "tags": list(tags)}
    candidates = []
    for candidate in _mappings(model):
        mapping = {key: value for key, value in (candidate | shared).items() if value not in ({}, [])}
        with suppress(OpbenchError):
            candidates.append((mapping, override.applied(_loaded(mapping, model.op))))
    return candidates


def suggest_cases(candidates: Sequence[Candidate], survivors: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """For each survivor that some candidate catches, that candidate as YAML."""
    suggestions: dict[str, str] = {}
    # A kernel need not return optional outputs, so a case that relies on them is the last resort.
    for judged in (_required_only, lambda case: case):
        left = [fault for fault in survivors if fault not in suggestions]
        trials = [(mapping, try_faults(judged(case), left)) for mapping, case in candidates if left]
        for mapping, caught in _fewest([(m, trial.caught) for m, trial in trials if not trial.has_warnings]):
            named = (mapping | {"name": f"catch-{caught[0]}" + f"-{number}" * (number > 1)} for number in count(1))
            unique = next(each for each in named if _loaded(each, candidates[0][1].op).id not in taken)
            suggestions |= dict.fromkeys(caught, f"---\n# Catches {', '.join(caught)}\n{to_yaml(unique)}")
    return suggestions


def _required_only(case: Case) -> Case:
    return replace(case, tolerances={name: each for name, each in case.tolerances.items() if name in case.required})


def _fewest(catches: list[tuple[dict[str, Any], tuple[str, ...]]]) -> Iterator[tuple[dict[str, Any], tuple[str, ...]]]:
    """Few cases to paste: each time, the one that catches most of what is left."""
    while catches and (best := max(catches, key=lambda each: len(each[1])))[1]:
        yield best
        catches = [(mapping, tuple(fault for fault in caught if fault not in best[1])) for mapping, caught in catches]

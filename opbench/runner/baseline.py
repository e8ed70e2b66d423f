"""Comparing results with those of earlier reports: grown errors, loosened tolerances and vanished cases."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from opbench.errors import OpbenchError
from opbench.judge.results import CaseResult, OutputResult, Status
from opbench.runner.saved import read_report

_VANISHED_NAMED = 50


class Baseline:
    def __init__(self, paths: Sequence[Path], factor: float) -> None:
        if not 1 <= factor < float("inf"):
            raise OpbenchError(f"--baseline-factor {factor:g}: expected a finite number of at least 1")
        self._factor = factor
        self._backends: dict[str, None] = {}
        self._earlier: dict[str, list[tuple[Path, CaseResult]]] = {}
        for path in paths:
            report = read_report(path)
            self._backends[report.backend] = None
            for case in report.cases:
                self._earlier.setdefault(case.id, []).append((path, case))

    def seeds_of(self, identifier: str) -> set[int]:
        """The seeds on which the baseline has figures for a case."""
        return {case.seed for _, case in self._earlier.get(identifier, ()) if case.outputs}

    def warnings(self, backend: str, all_ids: Collection[str], globs: Sequence[str]) -> list[str]:
        """Under `--id`, as in a repro command that names one file, only the ids asked for can have vanished."""
        found = [f"the baseline was run on {other}, not on {backend}" for other in self._backends if other != backend]
        vanished = sorted(
            each
            for each in self._earlier
            if each not in all_ids and (not globs or any(fnmatchcase(each, glob) for glob in globs))
        )
        found += [f"{each} is in the baseline but has vanished from the files" for each in vanished[:_VANISHED_NAMED]]
        if len(vanished) > _VANISHED_NAMED:
            found.append(f"{len(vanished) - _VANISHED_NAMED} more cases of the baseline have vanished from the files")
        return found

    def compared(self, result: CaseResult, by_seed: Mapping[int, CaseResult]) -> CaseResult:
        """`by_seed` has the same case on the baseline's seeds, since under `--seeds` the worst one may be another."""
        warnings = dict.fromkeys(result.warnings)
        for path, old in self._earlier.get(result.id, ()):
            if not (old.outputs and result.outputs):
                continue
            new = by_seed.get(old.seed, result)
            same_inputs = bool(old.inputs_hash) and old.inputs_hash == new.inputs_hash
            if not same_inputs:
                warnings["its inputs are not the baseline's, so its errors were not compared"] = None
            now, grown = {output.name: output for output in new.outputs}, []
            for before in old.outputs:
                if (after := now.get(before.name)) is None:
                    warnings[f"{before.name} is checked in the baseline, but no longer"] = None
                    continue
                warnings |= dict.fromkeys(_loosened(before, after, same_inputs))
                grown += list(self._grown(before, after)) if same_inputs else []
            if grown and result.status == Status.PASS:
                result = self._regressed(result, new, grown, path)
        return replace(result, warnings=tuple(warnings))

    def _grown(self, before: OutputResult, after: OutputResult) -> Iterator[str]:
        if after.max_ulp <= 0.5 or before.dtype != after.dtype:
            return
        for label, old, new in (("RMSE", before.rmse, after.rmse), ("worst error", before.max_abs, after.max_abs)):
            if new > self._factor * old:
                times = f" ({new / old:.3g} times)" if old else ""
                yield f"{after.name}: {label} grew from {old:.2e} to {new:.2e}{times}"

    def _regressed(self, result: CaseResult, measured: CaseResult, grown: list[str], path: Path) -> CaseResult:
        arguments = ["--baseline", str(path), "--baseline-factor", str(self._factor).removesuffix(".0")]
        seed = f" on seed {measured.seed}" if measured.seed != result.seed else ""
        heading = f"within its tolerance, but{seed} over {self._factor:g} times as far off as in the baseline"
        repro = result.repro and f"{result.repro} {shlex.join(arguments)}"
        return replace(result, status=Status.REGRESSED, message="\n".join([heading, *grown]), repro=repro)


def _numbers(tolerance: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in tolerance.items() if type(value) in (int, float)}


def _described(tolerance: Mapping[str, Any]) -> str:
    numbers = [f"{key}={value:g}" for key, value in _numbers(tolerance).items()]
    return " ".join(numbers if tolerance["name"] == "fixed" else [tolerance["name"], *numbers])


def _loosened(before: OutputResult, after: OutputResult, same_inputs: bool) -> Iterator[str]:
    """Where numbers cannot be compared, the share of each tolerance that the same errors use tells."""
    old, new = _numbers(before.tolerance), _numbers(after.tolerance)
    subject = f"the tolerance of {after.name}"
    change = f"from {_described(before.tolerance)} to {_described(after.tolerance)}"
    same_errors = same_inputs and (before.rmse, before.max_abs) == (after.rmse, after.max_abs)
    if before.dtype != after.dtype:
        yield f"{after.name} is {after.dtype} but {before.dtype} in the baseline, so its errors were not compared"
    elif before.tolerance["name"] == after.tolerance["name"]:
        if any(value > old.get(key, 0) for key, value in new.items()):
            yield f"{subject} was loosened {change}"
        elif same_errors and after.used < 0.99 * before.used:
            yield f"{subject} was loosened: the same errors use {after.used:.1%} of it, down from {before.used:.1%}"
    elif new.get("mismatch_ratio", 0) > old.get("mismatch_ratio", 0) or (same_errors and after.used < before.used):
        yield f"{subject} was loosened {change}"
    elif not (same_errors and after.used > before.used):
        yield f"{subject} changed {change}, which may have loosened it"

"""Comparing results with those of earlier reports: grown errors, loosened tolerances and vanished cases."""

import math
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from opbench.cases.case import Case
from opbench.cases.select import parse_shard, shard_of
from opbench.errors import OpbenchError
from opbench.judge.results import CaseResult, OutputResult, Status
from opbench.runner.saved import read_report
from opbench.runner.spelling import backend_identity

_VANISHED_NAMED = 50
# From the baseline's status to one that keeps the gate green while it checks less.
_RETREATS = {
    *((old, Status.SKIP) for old in Status if old not in (Status.SKIP, Status.ERROR)),
    *((old, Status.XFAIL) for old in (Status.PASS, Status.XPASS, Status.REGRESSED)),
}


class Baseline:
    def __init__(self, paths: Sequence[Path], factor: float) -> None:
        if not 1 <= factor < float("inf"):
            raise OpbenchError(f"--baseline-factor {factor:g}: expected a finite number of at least 1")
        self._factor = factor
        self._reports = {path: read_report(path) for path in paths}
        self._earlier: dict[str, list[tuple[Path, CaseResult]]] = {}
        for path, report in self._reports.items():
            for case in report.cases:
                self._earlier.setdefault(case.id, []).append((path, case))

    def seeds_of(self, identifier: str) -> set[int]:
        """The seeds on which the baseline has figures for a case."""
        return {case.seed for _, case in self._earlier.get(identifier, ()) if case.outputs}

    def misfits(self, backend: str, selected: Sequence[Case], in_shard: Sequence[Case]) -> list[str]:
        """Warnings for a baseline that says less about this run than it seems to."""
        ops, reports = {case.op.name for case in selected}, self._reports.values()
        found = [
            f"the baseline was run on {other}, not on {backend}"
            for other in dict.fromkeys(report.backend for report in reports)
            if backend_identity(other, ops) != backend_identity(backend, ops)
        ]
        found += [
            f"the baseline {path} is incomplete, so the cases that it lacks were not compared"
            for path, report in self._reports.items()
            if not report.complete
        ]
        shards = {parse_shard(report.shard or "1/1") for report in reports}
        count = max(count for _, count in shards)
        lacking = {
            shard_of(case.id, count)
            for case in in_shard
            if case.id not in self._earlier and not any(shard_of(case.id, of) == index for index, of in shards)
        }
        found += [f"the baseline lacks shard {each}/{count}, whose cases were not compared" for each in sorted(lacking)]
        if not found and not any(case.id in self._earlier for case in selected):
            found.append("the baseline has none of the selected cases, so nothing was compared")
        return found

    def vanished(self, all_ids: Collection[str], globs: Sequence[str]) -> list[str]:
        """Under `--id`, as in a repro command that names one file, only the ids asked for can have vanished."""
        vanished = sorted(
            each
            for each in self._earlier
            if each not in all_ids and (not globs or any(fnmatchcase(each, glob) for glob in globs))
        )
        found = [f"{each} is in the baseline but has vanished from the files" for each in vanished[:_VANISHED_NAMED]]
        if len(vanished) > _VANISHED_NAMED:
            found.append(f"{len(vanished) - _VANISHED_NAMED} more cases of the baseline have vanished from the files")
        return found

    def compared(self, result: CaseResult, by_seed: Mapping[int, CaseResult]) -> CaseResult:
        """`by_seed` has the same case on the baseline's seeds, since under `--seeds` the worst one may be another."""
        warnings = dict.fromkeys(result.warnings)
        for path, old in self._earlier.get(result.id, ()):
            if (old.status, result.status) in _RETREATS:
                warnings[f"it is {result.status.upper()} now, but {old.status.upper()} in the baseline"] = None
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
            # A failure that has only now been declared is expected to be further off than a pass.
            is_known = result.status == Status.XFAIL and old.status in (Status.FAIL, Status.XFAIL)
            if grown and (result.status == Status.PASS or is_known):
                result = self._regressed(result, new, grown, path)
        return replace(result, warnings=tuple(warnings))

    def _grown(self, before: OutputResult, after: OutputResult) -> Iterator[str]:
        if after.max_ulp <= 0.5 or before.dtype != after.dtype:
            return
        for label, old, new in (("RMSE", before.rmse, after.rmse), ("worst error", before.max_abs, after.max_abs)):
            if new > self._factor * old:
                times = f" ({new / old:.3g} times)" if old and math.isfinite(new) else ""
                yield f"{after.name}: {label} grew from {old:.2e} to {new:.2e}{times}"
        # One NaN makes both figures infinite, and then only the count can grow.
        if not math.isfinite(before.max_abs) and after.mismatches > self._factor * before.mismatches:
            yield f"{after.name}: the mismatches grew from {before.mismatches} to {after.mismatches}"

    def _regressed(self, result: CaseResult, measured: CaseResult, grown: list[str], path: Path) -> CaseResult:
        arguments = ["--baseline", str(path), "--baseline-factor", str(self._factor).removesuffix(".0")]
        seed = f" on seed {measured.seed}" if measured.seed != result.seed else ""
        standing = "within its tolerance" if result.status == Status.PASS else f"a known failure ({result.message})"
        heading = f"{standing}, but{seed} over {self._factor:g} times as far off as in the baseline"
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

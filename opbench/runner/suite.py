"""A whole run: from a selection of case files to a report."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace

from opbench import backends
from opbench.backends.base import BackendSpec
from opbench.cases.override import ToleranceOverride
from opbench.cases.select import Selection, Suite, load_suite, parse_shard
from opbench.results import BREAKS_THE_GATE, CaseResult, Report
from opbench.runner.case import RunOptions
from opbench.runner.local import run_locally


@dataclass(frozen=True)
class Request:
    """Everything that `opbench run` is asked, but for where its output goes."""

    selection: Selection
    backend: BackendSpec = field(default_factory=BackendSpec)
    tolerance: ToleranceOverride = field(default_factory=ToleranceOverride)
    seeds: int = 1
    repeat: int = 1
    jobs: int | None = None
    stop_at_failure: bool = False
    pictures: bool = False
    strict: bool = False

    def load(self) -> Suite:
        """The selected cases with their final tolerances, once the backend has been checked."""
        op_files = [*self.selection.op_files, *backends.operator_files(self.backend)]
        suite = load_suite(replace(self.selection, op_files=op_files))
        backends.check_backend(self.backend, suite.cases)
        return replace(suite, cases=[self.tolerance.applied(case) for case in suite.cases])

    def options(self) -> RunOptions:
        selection = self.selection
        words = [word for path in selection.op_files for word in ("--ops", str(path))]
        if selection.overrides:
            # These decide which entries --set reaches.
            words += [word for op in selection.ops for word in ("--op", op)]
            words += [word for tag in selection.tags for word in ("--tag", tag)]
        words += [*self.backend.arguments(), *self.tolerance.arguments()]
        for option, count in (("--seeds", self.seeds), ("--repeat", self.repeat)):
            words += [option, str(count)] if count > 1 else []
        repro = None if self.backend.function else tuple(words)
        return RunOptions(self.backend, self.seeds, self.repeat, self.tolerance.shows_all, self.pictures, repro)


class Run:
    """Creating one checks all its input. `report` is valid at any time, also after an interrupt."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.suite = request.load()
        self._results: list[CaseResult] = []

    def _start(self) -> Generator[CaseResult, None, None]:
        return run_locally(self.suite.cases, self._request.options(), self._request.jobs)

    def execute(self, on_result: Callable[[CaseResult], None] = lambda result: None) -> None:
        with closing(self._start()) as results:
            for result in results:
                self._results.append(result)
                on_result(result)
                if self._request.stop_at_failure and result.status in BREAKS_THE_GATE:
                    break

    def report(self) -> Report:
        request = self._request
        shard = "{}/{}".format(*parse_shard(request.selection.shard)) if request.selection.shard else None
        complete = len(self._results) == len(self.suite.cases)
        warned = sum(len(result.warnings) for result in self._results)
        violations = (f"--strict: {warned} warnings",) if request.strict and warned else ()
        return Report(request.backend.name, list(self._results), complete, shard, violations=violations)

"""A run in brief, as every format shows it: one table, the failures by cause, and the warnings."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from opbench.judge.results import BREAKS_THE_GATE, CaseResult, Report, Status
from opbench.report import text
from opbench.runner.keys import DEFAULT_KEYS, value_of

_FIGURES = ("max abs", "max rel", "max ULP", "tolerance", "spent")
NOTES = (
    "spent: how much of the allowance beyond the output's own rounding was used.",
    "Sound kernels show a large max rel and max ULP where a result is near 0.",
)
_MOST_OPS_NAMED = 4


@dataclass(frozen=True)
class Summary:
    """A row for each combination of the keys' values: those values, a count for each status, then the figures."""

    keys: Sequence[str]
    statuses: Sequence[Status]
    rows: list[list[str]]

    @property
    def columns(self) -> list[str]:
        return [*self.keys, *self.statuses, *_FIGURES]

    def is_text(self, column: int) -> bool:
        return column < len(self.keys) or self.columns[column] == "tolerance"

    def status_at(self, column: int) -> Status | None:
        return dict(enumerate(self.statuses, len(self.keys))).get(column)


def summarize(cases: Sequence[CaseResult], keys: Sequence[str] = ()) -> Summary:
    keys = keys or DEFAULT_KEYS
    groups: dict[tuple[str, ...], list[CaseResult]] = {}
    for case in cases:
        groups.setdefault(tuple(value_of(case, key) for key in keys), []).append(case)
    # Each key's values keep the order in which they first come.
    ranks = [{value: rank for rank, value in enumerate(dict.fromkeys(values))} for values in zip(*groups, strict=True)]
    present = {case.status for case in cases}
    statuses = [status for status in Status if status in present]
    rows = []
    for values in sorted(groups, key=lambda values: [rank[each] for rank, each in zip(ranks, values, strict=True)]):
        counts = Counter(case.status for case in groups[values])
        rows.append([*values, *(str(counts[status]) for status in statuses), *_figures(groups[values])])
    return Summary(keys, statuses, rows)


def _figures(cases: Sequence[CaseResult]) -> list[str]:
    # An expected failure's errors would hide those of the cases beside it.
    outputs = [output for case in cases if case.status != Status.XFAIL for output in case.outputs]
    outputs = outputs or [output for case in cases for output in case.outputs]
    if not outputs:
        return ["-"] * len(_FIGURES)
    (commonest, _), *others = Counter(text.tolerance_text(output.tolerance) for output in outputs).most_common()
    spent = [output.used_beyond_rounding for output in outputs if output.used_beyond_rounding is not None]
    # An output that is allowed nothing beyond its rounding has no such figure, but its mismatches must show.
    spent += [output.used for output in outputs if output.used > 1]
    return [
        text.error_text(max(output.max_abs for output in outputs)),
        text.error_text(max(output.max_rel for output in outputs)),
        text.ulp_text(max(output.max_ulp for output in outputs)),
        f"{commonest} +{len(others)}" if others else commonest,
        text.used_text(max(spent)) if spent else "-",
    ]


@dataclass(frozen=True)
class Group:
    """Cases that broke the gate in one way."""

    trait: str
    cases: list[CaseResult]

    @property
    def heading(self) -> str:
        """Such as `27 FAIL, likely cause zeros (softmax 15, rmsnorm 12)`."""
        ops = Counter(case.op for case in self.cases).most_common()
        named = [f"{op} {count}" if ops[1:] else op for op, count in ops[:_MOST_OPS_NAMED]]
        named += [text.counted(len(ops) - len(named), "more operator")] if len(ops) > len(named) else []
        kind = ", ".join(filter(None, [self.cases[0].status.upper(), self.trait]))
        return f"{len(self.cases)} {kind} ({', '.join(named)})"


def failure_groups(cases: Sequence[CaseResult]) -> list[Group]:
    """The largest first."""
    groups: dict[tuple[Status, str, str], Group] = {}
    for case in cases:
        if case.status in BREAKS_THE_GATE:
            trait, detail = _trait(case)
            groups.setdefault((case.status, trait, detail), Group(trait, [])).cases.append(case)
    return sorted(groups.values(), key=lambda group: -len(group.cases))


def _trait(case: CaseResult) -> tuple[str, str]:
    """What a case's group has in common in words, and what else tells that group from others."""
    if case.causes:
        return f"likely cause {case.causes[0].name}", ""
    if not all(output.passed for output in case.outputs):
        return "no known cause" if case.status == Status.FAIL else "", case.op
    if case.status in (Status.FAIL, Status.ERROR):
        return "one kind of message", re.sub(r"\d+", "", case.message.partition("\n")[0].replace(case.id, ""))
    return "", ""


def warnings_of(report: Report) -> list[tuple[str, int, str]]:
    """Each warning once: the first case that has it, if any; how many more do; and its text."""
    ids: dict[str, list[str]] = {}
    for case in report.cases:
        for warning in case.warnings:
            ids.setdefault(warning, []).append(case.id)
    return [(first, len(more), each) for each, (first, *more) in ids.items()] + [("", 0, w) for w in report.warnings]


def warning_lines(report: Report) -> list[str]:
    return [
        f"warning: {first}{f' and {more} more' if more else ''}{': ' if first else ''}{warning}"
        for first, more, warning in warnings_of(report)
    ]

"""A Markdown summary for a CI job: the table, then the failures.

Users' text appears only as code, where no markup, link or mention is live.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from opbench.judge.results import BREAKS_THE_GATE, CaseResult, Report, Status
from opbench.report import text
from opbench.report.summary import NOTES, failure_groups, summarize, warnings_of

Item = TypeVar("Item")

# Bytes for each section. GitHub drops a job summary over 1 MiB, and these add up to less.
_ROOM = {
    "violations": 20_000,
    "failures": 700_000,
    "warnings": 50_000,
    "summary": 30_000,
    "groups": 20_000,
    "others": 200_000,
}
_LONGEST_SPAN = 1000
_LONGEST_BLOCK = 4000
_VERDICTS = ("the gate holds", "the gate fails", "nothing was judged")


def _clipped(content: str, limit: int) -> str:
    """The end is kept too: that of a traceback names the error."""
    content = text.printable(content)
    return content if len(content) <= limit else f"{content[: limit // 2]} [...] {content[-limit // 2 :]}"


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    content = _clipped(content, _LONGEST_SPAN).replace("\n", " ").strip()
    fence, space = _fence(content, 1), " " * ("`" in content)
    return f"{fence}{space}{content}{space}{fence}" if content else ""


def _block(content: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}text\n{content}\n{fence}\n\n"


def _row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _header(columns: Sequence[str]) -> str:
    left = ("case", "output", "tolerance", "status", "note")
    return _row(columns) + _row(":--" if column in left else "--:" for column in columns)


def _output_rows(case: CaseResult) -> list[list[str]]:
    cells = (text.output_cells(case, output) for output in case.outputs)
    rows = [[_code(name), *figures, _code(rule), used, status] for name, *figures, rule, used, status in cells]
    return rows + [[_code(name), *[""] * 4, "not checked", "", ""] for name in case.not_checked]


def _failure(case: CaseResult) -> str:
    parts = [f"#### {case.status.upper()} {_code(case.id)}\n\n"]
    if rows := _output_rows(case):
        parts += [_header(text.COLUMNS), *map(_row, rows), "\n"]
    if lines := text.failure_lines(case):
        parts.append(_block(_clipped("\n".join(lines), _LONGEST_BLOCK)))
    if case.repro:
        parts.append(_block(_clipped(case.repro, _LONGEST_BLOCK)))
    return "".join(parts)


def _other(case: CaseResult) -> str:
    rows = _output_rows(case) or [[*[""] * 7, case.status.upper()]]
    first = _row([_code(case.id), *rows[0], _code(case.message)])
    return first + "".join(_row(["", *row, ""]) for row in rows[1:])


def _within(section: str, items: Sequence[Item], show: Callable[[Item], str]) -> Iterator[str]:
    room = _ROOM[section]
    for count, item in enumerate(items):
        part = show(item)
        room -= len(part.encode())
        if room < 0:
            yield f"\n{len(items) - count} more are not shown; the JSON report has them all.\n"
            break
        yield part
    yield "\n"


def _warning(entry: tuple[str, int, str]) -> str:
    first, more, warning = entry
    cases = f"{_code(first)}{f' and {more} more' if more else ''}: " if first else ""
    return f"- {cases}{_code(warning)}\n"


def _summary(report: Report, by: Sequence[str]) -> Iterator[str]:
    summary = summarize(report.cases, by)

    def row(cells: Sequence[str]) -> str:
        return _row(_code(cell) if summary.is_text(at) else cell for at, cell in enumerate(cells))

    columns = [*map(_code, summary.keys), *summary.columns[len(summary.keys) :]]
    yield (
        "### Summary\n\n" + _row(columns) + _row(":--" if summary.is_text(at) else "--:" for at in range(len(columns)))
    )
    yield from _within("summary", summary.rows, row)
    yield " ".join(NOTES) + "\n\n"


def render(report: Report, by: Sequence[str] = ()) -> Iterator[str]:
    yield f"## opbench: {_VERDICTS[report.exit_code]}\n\n{_code(text.summary_text(report))}\n\n"
    if not report.complete:
        yield "**The run is incomplete:** some cases were not judged.\n\n"
    if report.violations:
        yield from _within("violations", report.violations, lambda each: f"- **The gate fails:** {_code(each)}\n")
    if report.cases:
        yield from _summary(report, by)
    if groups := failure_groups(report.cases):
        yield "### Failures\n\n"
        yield from _within("groups", groups, lambda group: f"- {_code(group.heading)}\n")
        # One of each group comes first, so that a long report loses none of them.
        failures = [group.cases[0] for group in groups] + [case for group in groups for case in group.cases[1:]]
        yield from _within("failures", failures, _failure)
    if warnings := warnings_of(report):
        yield "### Warnings\n\n"
        yield from _within("warnings", warnings, _warning)
    if others := [case for case in report.cases if case.status not in BREAKS_THE_GATE]:
        others.sort(key=lambda case: case.status == Status.PASS)
        yield f"<details><summary>{text.counted(len(others), 'case')} without a failure</summary>\n\n"
        yield _header(["case", *text.COLUMNS, "note"])
        yield from _within("others", others, _other)
        yield "</details>\n"

"""Results on a terminal or a pipe: the rows or their summary, the failures by cause, then the verdict."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.text import Text

from opbench.judge.results import BREAKS_THE_GATE, CaseResult, Report, Status
from opbench.report import text
from opbench.report.summary import NOTES, Group, failure_groups, summarize, warning_lines
from opbench.report.table import Row, Table

STYLES = {
    "PASS": "green",
    "SKIP": "dim",
    "XFAIL": "yellow",
    **{status.upper(): "bold red" for status in BREAKS_THE_GATE},
}
PRE_CHECK_NOTE = "* A pre-check: the baseline is the formula evaluated in the compute dtype."
# A run with more rows than this is summed up, unless it is verbose.
_MOST_ROWS = 24
_MOST_LISTED = 5
_TEXT_COLUMNS = ("case", "output", "tolerance", "status")


def make_console(file: TextIO) -> Console:
    """Nothing printed is read as markup, and no line is wrapped or cropped unless this module does it."""
    return Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(console: Console, message: str, style: str = "", indent: int = 0, wrap: bool = True) -> None:
    """Print text safely. Commands are not wrapped, so that they can be pasted."""
    margin = " " * indent
    for line in text.printable(message).split("\n"):
        shown = margin + line
        if wrap and len(shown) > console.width:
            shown = textwrap.fill(
                shown, console.width, subsequent_indent=margin + "  ", break_long_words=False, break_on_hyphens=False
            )
        console.print(Text(shown, style))


def _print_rows(console: Console, table: Table, rows: Iterable[Row]) -> None:
    console.print(*table.head(), sep="\n")
    for row in rows:
        console.print(*table.lines(row), sep="\n")
        for note in row.below:
            say(console, note, "dim", indent=3)


def _case_rows(case: CaseResult, verbose: bool) -> list[Row]:
    rows = [Row(["", *text.output_cells(case, each)], below=text.standards_lines(each)) for each in case.outputs]
    rows += [Row(["", name, *[""] * 4, "not checked", "", ""]) for name in case.not_checked]
    rows = rows or [Row([*[""] * 8, case.status.upper()])]
    for row in rows:
        row.styles[len(text.COLUMNS)] = STYLES.get(row.cells[-1], "")
    rows[0].cells[0] = case.id.removeprefix(f"{case.op}/")
    if case.message and case.status not in BREAKS_THE_GATE:
        rows[-1].below.append(case.message)
    if verbose and case.plan:
        rows[-1].below.append(f"plan: {case.plan}")
    return rows


def print_case_table(console: Console, case: CaseResult) -> None:
    """One case's rows, with nothing between them."""
    rows = [
        Row(row.cells[1:], {len(text.COLUMNS) - 1: row.styles[len(text.COLUMNS)]}) for row in _case_rows(case, False)
    ]
    is_text = [column in _TEXT_COLUMNS for column in text.COLUMNS]
    _print_rows(console, Table(text.COLUMNS, is_text, rows, 0, console.width), rows)


def _print_listing(console: Console, cases: Sequence[CaseResult], verbose: bool) -> None:
    """Every row, under its operator, in one layout."""
    rows: dict[str, list[Row]] = {}
    for case in cases:
        rows.setdefault(case.op, []).extend(_case_rows(case, verbose))
    headers = ["case", *text.COLUMNS]
    is_text = [column in _TEXT_COLUMNS for column in headers]
    table = Table(headers, is_text, [row for each in rows.values() for row in each], 1, console.width)
    for op, own in rows.items():
        counts = Counter(case.status for case in cases if case.op == op)
        say(console, f"{op}: " + ", ".join(f"{count} {status}" for status, count in counts.items()), "bold")
        _print_rows(console, table, own)
        console.print()


def _print_summary(console: Console, cases: Sequence[CaseResult], by: Sequence[str]) -> None:
    summary = summarize(cases, by)
    columns = range(len(summary.columns))
    styles = {column: STYLES[status.upper()] for column in columns if (status := summary.status_at(column))}
    rows = [
        Row(cells, {at: "dim" if cells[at] == "0" else each for at, each in styles.items()}) for cells in summary.rows
    ]
    table = Table(summary.columns, list(map(summary.is_text, columns)), rows, len(summary.keys), console.width)
    _print_rows(console, table, rows)
    console.print()
    say(console, "\n".join(NOTES), "dim")


def _print_unlisted(console: Console, cases: Sequence[CaseResult]) -> None:
    """What a listing would have said that the summary table does not."""
    skips = Counter(case.message for case in cases if case.status == Status.SKIP).most_common()
    for reason, count in skips[:_MOST_LISTED]:
        say(console, f"{count} SKIP: {reason}", "dim")
    if rest := sum(count for _, count in skips[_MOST_LISTED:]):
        say(console, f"{rest} SKIP for other reasons", "dim")
    if unchecked := dict.fromkeys(f"{case.op}'s {name}" for case in cases for name in case.not_checked):
        say(console, f"Not returned, so not checked: {', '.join(unchecked)}.", "dim")
    say(console, "-v lists every case; --by KEY,KEY groups them another way.", "dim")


def _print_tables(console: Console, cases: Sequence[CaseResult], verbose: bool, by: Sequence[str]) -> None:
    outputs = [output for case in cases for output in case.outputs]
    standards = {name for output in outputs for name in output.standards or ()}
    is_summed_up = bool(by) or sum(len(case.outputs) or 1 for case in cases) > _MOST_ROWS
    is_listed = verbose or bool(standards) or not is_summed_up
    if is_listed:
        _print_listing(console, cases, verbose)
    if is_summed_up:
        _print_summary(console, cases, by)
    if not is_listed:
        _print_unlisted(console, cases)
    has_note = any(each.tolerance.get("pre_check") for each in outputs) or any(map(text.is_pre_check, standards))
    if has_note:
        say(console, PRE_CHECK_NOTE, "dim")
    if is_summed_up or has_note:
        console.print()


def _print_failure(console: Console, case: CaseResult) -> None:
    say(console, f"{case.status.upper()} {case.id}", "bold red", wrap=False)
    for line in text.failure_lines(case):
        say(
            console,
            line,
            "yellow" if line.startswith("likely cause") else "",
            indent=2,
            wrap=case.status != "error",
        )
    if case.repro:
        say(console, f"repro: {case.repro}", "cyan", indent=2, wrap=False)


def _print_group(console: Console, group: Group, verbose: bool) -> None:
    first, *others = group.cases
    if others:
        say(console, f"{group.heading}:", "bold")
    _print_failure(console, first)
    if verbose:
        for case in others:
            console.print()
            _print_failure(console, case)
    elif others:
        for case in others[:_MOST_LISTED]:
            say(console, f"also {case.status.upper()} {case.id}", "red", indent=2, wrap=False)
        if unnamed := len(others[_MOST_LISTED:]):
            say(console, f"and {unnamed} more; -v shows each in full", "dim", indent=2)
    console.print()


def print_warnings(console: Console, report: Report) -> None:
    for line in warning_lines(report):
        say(console, line, "yellow")


def print_report(
    console: Console,
    errors: Console,
    report: Report,
    verbosity: int = 0,
    seconds: float | None = None,
    by: Sequence[str] = (),
) -> None:
    """Below verbosity 0 there is no table unless `by` asks for one, and above it every row, plan and failure."""
    if report.cases and (verbosity >= 0 or by):
        _print_tables(console, report.cases, verbosity > 0, by)
    for group in failure_groups(report.cases):
        _print_group(console, group, verbosity > 0)
    print_warnings(errors, report)
    for violation in report.violations:
        say(console, f"The gate fails: {violation}", "bold red")
    if report.exit_code == 2 and report.cases:
        say(errors, "Every case was skipped, so nothing was judged.", "bold red")
    timing = "" if seconds is None else f" in {seconds:.1f} s"
    say(console, text.summary_text(report) + timing, "bold green" if report.passed else "bold red", wrap=False)

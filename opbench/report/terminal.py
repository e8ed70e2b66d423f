"""Results on a terminal or a pipe: one table an operator, then the failures, then a summary."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from opbench.judge.results import BREAKS_THE_GATE, CaseResult, Report
from opbench.report import text

STYLES = {
    "PASS": "green",
    "SKIP": "dim",
    "XFAIL": "yellow",
    **{status.upper(): "bold red" for status in BREAKS_THE_GATE},
}
PRE_CHECK_NOTE = "* A pre-check: the baseline is the formula evaluated in the compute dtype."
# A run with more passing rows than this shows only the tightest of them, unless it is verbose.
_MOST_PASSING_ROWS = 24
_MOST_OPS_BY_DTYPE = 3
_LEFT_ALIGNED = ("case", "output", "tolerance", "status")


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


@dataclass
class _Row:
    # Empty on a case's later rows.
    case: str
    cells: list[str]
    below: list[str] = field(default_factory=list)


def _rows(case: CaseResult, verbose: bool, only: str | None = None) -> list[_Row]:
    rows = [
        _Row("", text.output_cells(case, each), text.standards_lines(each))
        for each in case.outputs
        if only in (None, each.name)
    ]
    if only is None:
        rows += [_Row("", [name, *[""] * 4, "not checked", "", ""]) for name in case.not_checked]
    rows = rows or [_Row("", [*[""] * 7, case.status.upper()])]
    rows[0].case = case.id.removeprefix(f"{case.op}/")
    if case.message and case.status not in BREAKS_THE_GATE:
        rows[-1].below.append(case.message)
    if verbose and case.plan:
        rows[-1].below.append(f"plan: {case.plan}")
    return rows


def _trimmed(segments: Iterable[Segment]) -> Text:
    line = Text.assemble(*((each.text, each.style or "") for each in segments))
    line.rstrip()
    return line


def _print_table(console: Console, rows: Sequence[_Row]) -> None:
    """Where the case column does not fit, each case gets a line of its own above its rows."""
    lines = [[text.printable(cell).replace("\n", " ") for cell in (row.case, *row.cells)] for row in rows]
    headers = ["case", *text.COLUMNS]
    widths = [max(map(cell_len, column)) for column in zip(headers, *lines, strict=True)]
    names_cases = any(row.case for row in rows)
    has_case_column = names_cases and sum(widths) + 2 * len(widths) - 2 <= console.width
    if not has_case_column:
        first = "case / output" if names_cases else " output"
        headers, widths = [first, *headers[2:]], [max(widths[1] + 1, len(first)), *widths[2:]]
    gap = 2 if sum(widths) + 2 * len(widths) - 2 <= console.width else 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    for header in headers:
        table.add_column(header, justify="left" if header.split()[0] in _LEFT_ALIGNED else "right", no_wrap=True)
    for name, output, *figures, status in lines:
        cells = [name, output] if has_case_column else [f" {output}"]
        table.add_row(*map(Text, [*cells, *figures]), Text(status, STYLES.get(status, "")))
    options = console.options.update(width=sum(widths) + gap * len(widths))
    rendered = [_trimmed(line) for line in console.render_lines(table, options, pad=False)]
    for header_line in rendered[:2]:
        console.print(header_line)
    for row, line in zip(rows, rendered[2:], strict=True):
        if row.case and not has_case_column:
            say(console, row.case, wrap=False)
        console.print(line)
        for note in row.below:
            say(console, note, "dim", indent=3)


def print_case_table(console: Console, case: CaseResult) -> None:
    """One case's rows, with nothing between them."""
    _print_table(console, [_Row("", row.cells) for row in _rows(case, verbose=False)])


def _tightest(cases: Iterable[CaseResult], by_dtype: bool) -> list[_Row]:
    """The passing row that uses most of its tolerance, or each dtype's."""
    best: dict[str, tuple[float, CaseResult, str]] = {}
    for case in cases:
        key = case.dtype if by_dtype else ""
        for output in case.outputs:
            if key not in best or output.used > best[key][0]:
                best[key] = output.used, case, output.name
    return [row for _, case, name in best.values() for row in _rows(case, False, name)]


def print_tables(console: Console, cases: Sequence[CaseResult], verbose: bool = False) -> None:
    by_op: dict[str, list[CaseResult]] = {}
    for case in cases:
        by_op.setdefault(case.op, []).append(case)
    outputs = [output for case in cases for output in case.outputs]
    is_long = sum(len(case.outputs) or 1 for case in cases if case.status not in BREAKS_THE_GATE) > _MOST_PASSING_ROWS
    shows_all = verbose or not is_long or any(output.standards for output in outputs)
    by_dtype = len(by_op) <= _MOST_OPS_BY_DTYPE
    for op, group in by_op.items():
        counts = Counter(case.status for case in group)
        say(console, f"{op}: " + ", ".join(f"{count} {status}" for status, count in counts.items()), "bold")
        rows = [row for case in group if shows_all or case.status in BREAKS_THE_GATE for row in _rows(case, verbose)]
        rows += [] if shows_all else _tightest((case for case in group if case.status == "pass"), by_dtype)
        if rows:
            _print_table(console, rows)
        reasons = Counter(
            (case.status, case.message) for case in group if case.status in ("skip", "xfail") and not shows_all
        )
        for (status, reason), count in reasons.most_common(5):
            say(console, f"{count} {status.upper()}: {reason}", "dim")
        console.print()
    if not shows_all and any(case.status == "pass" for case in cases):
        each = "dtype" if by_dtype else "operator"
        say(console, f"Of the passing rows, each {each}'s tightest is shown; -v shows them all.", "dim")
    standards = {name for output in outputs for name in output.standards or ()}
    if any(output.tolerance.get("pre_check") for output in outputs) or any(map(text.is_pre_check, standards)):
        say(console, PRE_CHECK_NOTE, "dim")


def print_failure(console: Console, case: CaseResult) -> None:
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
    console.print()


def print_warnings(console: Console, report: Report) -> None:
    cases_by_warning: dict[str, list[str]] = {}
    for case in report.cases:
        for warning in case.warnings:
            cases_by_warning.setdefault(warning, []).append(case.id)
    for warning, ids in cases_by_warning.items():
        others = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        say(console, f"warning: {ids[0]}{others}: {warning}", "yellow")
    for warning in report.warnings:
        say(console, f"warning: {warning}", "yellow")


def print_report(
    console: Console, errors: Console, report: Report, verbosity: int = 0, seconds: float | None = None
) -> None:
    """Below verbosity 0 there are no tables, and above it every row and plan."""
    if verbosity >= 0:
        print_tables(console, report.cases, verbosity > 0)
    for case in report.cases:
        if case.status in BREAKS_THE_GATE:
            print_failure(console, case)
    print_warnings(errors, report)
    for violation in report.violations:
        say(console, f"The gate fails: {violation}", "bold red")
    if report.exit_code == 2 and report.cases:
        say(errors, "Every case was skipped, so nothing was judged.", "bold red")
    timing = "" if seconds is None else f" in {seconds:.1f} s"
    say(console, text.summary_text(report) + timing, "bold green" if report.passed else "bold red", wrap=False)

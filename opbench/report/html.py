"""One self-contained page. Its text is plain HTML; a script adds the pictures and the filters."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from opbench import __version__
from opbench.judge.results import BREAKS_THE_GATE, MAP_LEGEND, CaseResult, OutputResult, Picture, Report, Status
from opbench.report import text
from opbench.report.summary import NOTES, Group, Summary, failure_groups, summarize, warning_lines

# A kernel's error can hold any amount of its output. The JSON report keeps all of it.
_LONGEST_MESSAGE = 3000
# The first case of so many groups of failures starts unfolded.
_MOST_OPEN = 20
# Each case shows its own warnings too.
_MOST_WARNINGS = 20
_LEVELS = {glyph: level for level, glyph in enumerate(MAP_LEGEND)}
# Each stands for two cells of a map.
_PAIRS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


def _safe(value: object) -> str:
    return html.escape(text.printable(str(value)))


def _asset(name: str) -> str:
    return resources.files("opbench.report").joinpath(name).read_text(encoding="utf-8")


def render(report: Report, by: Sequence[str] = ()) -> Iterator[str]:
    constants = {"legend": list(MAP_LEGEND.values()), "bins": text.ULP_BINS, "pairs": _PAIRS, "columns": text.COLUMNS}
    script = f"const OPBENCH = {json.dumps(constants)};\n{_asset('html_page.js')}"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    yield (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">\n'
        f"<title>opbench: {_safe(text.summary_text(report))}</title>\n"
        f"<style>\n{_asset('html_page.css')}</style></head><body>\n"
    )
    yield _header(report)
    groups = failure_groups(report.cases)
    yield _summary(summarize(report.cases, by)) if report.cases else ""
    yield _causes(groups) if groups else ""
    yield _filters(report)
    yield "<main>\n"
    for number, group in enumerate(groups):
        yield _case(group.cases[0], f' id="group-{number}"' + " open" * (number < _MOST_OPEN))
        yield from map(_case, group.cases[1:])
    yield from (_case(case) for case in report.cases if case.status not in BREAKS_THE_GATE)
    yield f"</main>\n<footer>opbench {_safe(__version__)}</footer>\n<script>{script}</script></body></html>\n"


def _header(report: Report) -> str:
    verdict = ("The gate holds", "The gate fails", "Nothing was judged")[report.exit_code]
    warnings = warning_lines(report)
    # Those about the whole run come last, and appear nowhere else.
    of_cases = len(warnings) - len(report.warnings)
    if of_cases > _MOST_WARNINGS:
        warnings[_MOST_WARNINGS:of_cases] = [f"and {of_cases - _MOST_WARNINGS} more warnings, shown with their cases"]
    notes = _paragraphs(report.violations, "violation") + _paragraphs(warnings, "warning")
    return (
        f'<header><h1 class="{"pass" if report.passed else "fail"}">{verdict}</h1>\n'
        f"<p>{_safe(text.summary_text(report))}</p>{notes}</header>\n"
    )


def _summary(summary: Summary) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        kinds = (
            "text"
            if summary.is_text(at)
            else "zero"
            if cell == "0" and summary.status_at(at)
            else summary.status_at(at)
            for at, cell in enumerate(cells)
        )
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f'<{tag} class="{kind or ""}">{_safe(cell)}' for kind, cell in pairs) + "\n"

    rows = row("th", summary.columns) + "".join(row("td", cells) for cells in summary.rows)
    return f'<table id="summary">{rows}</table>{_paragraphs([" ".join(NOTES)], "note")}\n'


def _causes(groups: Sequence[Group]) -> str:
    items = (f'<li><a href="#group-{number}">{_safe(group.heading)}</a>' for number, group in enumerate(groups))
    return f'<ul id="causes">{"".join(items)}</ul>\n'


def _filters(report: Report) -> str:
    def select(name: str, label: str, values: Iterable[str]) -> str:
        options = "".join(f'<option value="{_safe(value)}">{_safe(value)}</option>' for value in values)
        return f'<label>{label} <select id="{name}"><option value="">all</option>{options}</select></label>\n'

    counts = report.summary
    return (
        "<nav hidden>\n"
        + select("status", "Status", (status for status in Status if counts[status]))
        + select("op", "Operator", sorted({case.op for case in report.cases}))
        + '<label>Id or cause <input id="search" type="search"></label>\n<span id="shown" role="status"></span></nav>\n'
    )


def _paragraphs(lines: Iterable[str], kind: str = "") -> str:
    opening = f'<p class="{kind}">' if kind else "<p>"
    return "".join(f"{opening}{_safe(line)}</p>" for line in lines)


def _case(case: CaseResult, attributes: str = "") -> str:
    used = text.used_text(max(output.used for output in case.outputs)) if case.outputs else ""
    cause = f"<em>{_safe(case.causes[0].name)}</em>" if case.causes else ""
    message, half = case.message, _LONGEST_MESSAGE // 2
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:half]}\n[{len(message) - 2 * half} characters left out]\n{message[-half:]}"
    notes = [f"warning: {warning}" for warning in case.warnings]
    notes += [f"not checked: {', '.join(case.not_checked)}"] if case.not_checked else []
    notes += [f"plan: {case.plan}"] if case.plan else []
    rows = "".join(
        "<tr>" + "".join(f"<td>{_safe(cell)}" for cell in text.output_cells(case, output)) for output in case.outputs
    )
    parts = [
        f'<details data-status="{_safe(case.status)}" data-op="{_safe(case.op)}"{attributes}>',
        f"<summary><b>{_safe(case.status.upper())}</b> <code>{_safe(case.id)}</code> {cause}<i>{used}</i></summary>",
        _paragraphs(text.cause_lines(case, most=2), "cause"),
        _paragraphs(filter(None, [message]), "log" if case.status == Status.ERROR else ""),
        f"<table>{rows}</table>" if rows else "",
        *map(_output, case.outputs),
        _paragraphs(notes, "note"),
        f"<pre>{_safe(case.repro)}</pre>" if case.repro else "",
    ]
    return "".join(parts) + "</details>\n"


def _output(output: OutputResult) -> str:
    lines = text.standards_lines(output)
    if not output.passed:
        worst = [text.element_text(output.name, element) for element in output.worst[:1]]
        lines = list(filter(None, ["; ".join(output.where), *worst, output.note, *lines]))
    if output.passed and not lines:
        return ""
    picture = f' data-picture="{_safe(_packed(output.picture))}"' if output.picture else ""
    return f"<section{picture}><h2>{_safe(output.name)}</h2>{_paragraphs(lines)}</section>"


def _packed(picture: Picture) -> str:
    """The numbers, then the map at two cells a character: a thousand failures must fit a page."""
    levels = [_LEVELS.get(glyph, 0) for glyph in "".join(picture.map)] + [0]
    cells = "".join(_PAIRS[first * 8 + second] for first, second in zip(levels[::2], levels[1::2], strict=False))
    lists = picture.shape, picture.cell, picture.ulp_counts, picture.ulp_mismatches
    return " ".join([*(",".join(map(str, each)) for each in lists), cells])

"""Numbers and sentences as every format shows them."""

import math
import re
from typing import Any

from opbench.judge.results import ULP_EDGES, CaseResult, Element, OutputResult, Picture, Report, Status

# Controls, line separators, direction overrides, and what XML or UTF-8 cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal or break a file."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text.replace("\r\n", "\n"))


def error_text(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def ulp_text(value: float) -> str:
    return f"{value:.2f}" if value < 100 else f"{value:.0f}" if value < 1e5 else f"{value:.1e}"


def used_text(share: float) -> str:
    """Rounded away from 100%, so that the figure never contradicts the verdict."""
    if share <= 1:
        return f"{math.floor(share * 1000) / 10:.1f}%"
    if share < 9.99:
        return f"{math.ceil(share * 100)}%"
    return f"{share:.0f}x" if share < 1e4 else f"{share:.0e}x" if math.isfinite(share) else "inf"


def _short(value: float) -> str:
    digits, exponent = f"{value:.5e}".split("e")
    return min(f"{value:g}", f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}", key=len)


def tolerance_text(tolerance: dict[str, Any]) -> str:
    name = str(tolerance.get("name", ""))
    if name not in ("fixed", "auto"):
        return name + "*" * bool(tolerance.get("pre_check"))
    text = f"r{_short(tolerance['rtol'])} a{_short(tolerance['atol'])}" if name == "fixed" else name
    return text + (f" m{_short(tolerance['mismatch_ratio'])}" if tolerance.get("mismatch_ratio") else "")


COLUMNS = ("output", "max abs", "max rel", "max ULP", "mismatches", "tolerance", "used", "status")


def output_cells(case: CaseResult, output: OutputResult) -> list[str]:
    """One row under COLUMNS."""
    blames_an_output = case.status in ("fail", "xfail") and not all(each.passed for each in case.outputs)
    status = "pass" if output.passed and blames_an_output else case.status
    figures = [
        error_text(output.max_abs),
        error_text(output.max_rel),
        ulp_text(output.max_ulp),
        str(output.mismatches),
    ]
    return [output.name, *figures, tolerance_text(output.tolerance), used_text(output.used), status.upper()]


def number_text(value: float, is_precise: bool = False) -> str:
    """An integer is exact. A float has 8 digits, or all that it has."""
    return repr(value).removesuffix(".0") if isinstance(value, int) or is_precise else f"{value:.8g}"


def element_text(name: str, element: Element) -> str:
    # Eight digits could hide the error of an element that is allowed less, as a float64 is.
    is_precise = element.allowed * 1e8 < abs(element.expected)
    actual, expected = (number_text(each, is_precise) for each in (element.actual, element.expected))
    index = f"[{', '.join(map(str, element.index))}]" if element.index else ""
    allowed = f"{error_text(element.allowed)} ({used_text(element.used)})"
    return f"{name}{index} = {actual}, expected {expected}, allowed {allowed}"


def is_pre_check(standard: str) -> bool:
    return standard.startswith(("flash", "cann-l"))


def standard_text(name: str) -> str:
    return name + "*" * is_pre_check(name)


def standards_lines(output: OutputResult) -> list[str]:
    """Under `--tolerance all`."""
    verdicts = (output.standards or {}).items()
    names = {
        word: [standard_text(name) for name, passed in verdicts if passed == wanted]
        for word, wanted in (("passes", True), ("fails", False))
    }
    return [f"{word}: {', '.join(listed)}" for word, listed in names.items() if listed]


def cause_lines(case: CaseResult, most: int = 1) -> list[str]:
    """Empty unless the case was diagnosed."""
    lines = [
        f"{'also possible' if rank else 'likely cause'}: {cause.name}: {cause.evidence}"
        + (f" (at {cause.place})" if cause.place else "")
        for rank, cause in enumerate(case.causes[:most])
    ]
    if case.diagnosis_error:
        return [*lines, f"the verdict stands, but its diagnosis crashed: {case.diagnosis_error}"]
    return lines or ["no known fault matches this output"] * any(output.where for output in case.outputs)


def failure_lines(case: CaseResult) -> list[str]:
    """What went wrong in a case, without its id and its repro command."""
    failed = [output for output in case.outputs if not output.passed]
    lines = case.message.splitlines() + cause_lines(case)
    for where in dict.fromkeys(output.where for output in failed if output.where):
        names = ", ".join(output.name for output in failed if output.where == where)
        lines.append(f"where in {names}: {'; '.join(where)}")
    for output in failed:
        lines += [element_text(output.name, element) for element in output.worst[: 3 if len(failed) == 1 else 1]]
        lines += [f"{output.name}: {output.note}"] if output.note else []
    return lines


def map_caption(picture: Picture) -> str:
    (rows, columns), (height, width) = picture.shape, picture.cell
    cell = "one element" if height * width == 1 else f"the worst of {height} x {width}"
    return f"{counted(rows, 'row')} x {counted(columns, 'column')}; a cell is {cell}"


ULP_BINS = (*(f"<= {edge:g}" for edge in ULP_EDGES), f"> {ULP_EDGES[-1]:g}", "NaN, Inf")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def summary_text(report: Report) -> str:
    counts = report.summary
    parts = [f"{counts[status]} {status}" for status in Status if counts[status]]
    warnings = len(report.warnings) + sum(len(case.warnings) for case in report.cases)
    parts += [counted(warnings, "warning")] if warnings else []
    shard = f", shard {report.shard}" if report.shard else ""
    text = f"{counted(len(report.cases), 'case')} on {report.backend}{shard}" + (
        f": {', '.join(parts)}" if parts else ""
    )
    return text + ("" if report.complete else " (incomplete)")

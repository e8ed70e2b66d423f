"""What `golden update` and `golden check` found, on a terminal or a pipe."""

from collections import Counter
from collections.abc import Iterable

from rich.console import Console

from opbench.golden.drift import Change
from opbench.golden.inventory import Finding
from opbench.report import text
from opbench.report.terminal import say

_WRONG = ("missing", "corrupt", "changed", "drifted", "error")
_DULL = ("ok", "unchanged", "skipped", "kept")
_MOST_REASONS = 8


def _change_text(change: Change) -> str:
    distance = f"{text.error_text(change.max_abs)} ({text.ulp_text(change.max_ulp)} ULP)"
    return f"{change.name}: {change.count} of {change.size} elements differ, by up to {distance}"


def print_findings(console: Console, findings: Iterable[Finding], *, checking: bool) -> int:
    """Print each finding as it is made, then a summary. Returns the exit code."""
    wrong = _WRONG if checking else ("error",)
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding.status] += 1
        style = "bold red" if finding.status in wrong else "dim" if finding.status in _DULL else "green"
        say(console, f"{finding.status:<9} {finding.id}", style, wrap=False)
        unshown = len(finding.reasons) - _MOST_REASONS
        reasons = [*finding.reasons[:_MOST_REASONS], *([f"and {unshown} more"] if unshown > 0 else [])]
        for line in (*reasons, *map(_change_text, finding.changes)):
            say(console, line, indent=10)
    code = 1 if counts.keys() & set(wrong) else 2 if set(counts) == {"skipped"} else 0
    parts = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no case in this shard"
    if checking and counts.keys() - {*_DULL, "error"}:
        say(console, "If that is intended, run `opbench golden update` on the same cases.")
    say(console, f"{text.counted(counts.total(), 'golden')}: {parts}", "bold red" if code else "bold green", wrap=False)
    return code

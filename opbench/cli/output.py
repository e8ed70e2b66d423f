"""Delivering a finished report: to its files, then to the terminal."""

import sys
from typing import Any, TextIO, cast

from rich.console import Console

from opbench.cli.options import Options
from opbench.judge.results import Report
from opbench.report.destinations import Destinations, discard
from opbench.report.terminal import make_console, print_report
from opbench.runner.interrupts import finishing_first


class _Unread:
    """A stream whose reader may leave, as `head` does. The exit code must stay the gate's."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(self._stream)


def _console(stream: TextIO) -> Console:
    return make_console(cast(TextIO, _Unread(stream)))


def console_for(destinations: Destinations) -> Console:
    """Tables give way to a report that is sent to stdout."""
    return _console(sys.stderr if destinations.uses_stdout else sys.stdout)


def deliver(report: Report, destinations: Destinations, options: Options, seconds: float | None = None) -> None:
    verbosity = options.get("verbose", 0) - options.get("quiet", 0)
    try:
        with finishing_first():
            destinations.write(report)
    finally:
        print_report(console_for(destinations), _console(sys.stderr), report, verbosity, seconds)

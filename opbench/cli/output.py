"""Delivering a finished report: to its files, then to the terminal."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.console import Console

from opbench.cli.options import Options
from opbench.report.destinations import Destinations, discard
from opbench.report.terminal import make_console, print_report
from opbench.results import Report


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


@contextmanager
def _finishing_first() -> Iterator[None]:
    """Holds one interrupt back until the end, since CI systems follow SIGINT with SIGTERM. A second gets through."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {each: signal.signal(each, hold) for each in numbers if signal.getsignal(each) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if held:
        raise KeyboardInterrupt


def deliver(report: Report, destinations: Destinations, options: Options, seconds: float | None = None) -> None:
    verbosity = options.get("verbose", 0) - options.get("quiet", 0)
    try:
        with _finishing_first():
            destinations.write(report)
    finally:
        print_report(console_for(destinations), _console(sys.stderr), report, verbosity, seconds)

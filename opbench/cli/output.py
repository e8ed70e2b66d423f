"""Delivering a finished report: to its files, then to the terminal."""

import sys

from rich.console import Console

from opbench.cli.options import Options
from opbench.report.destinations import Destinations
from opbench.report.terminal import make_console, print_report
from opbench.results import Report


def console_for(destinations: Destinations) -> Console:
    """Tables give way to a report that is sent to stdout."""
    return make_console(sys.stderr if destinations.uses_stdout else sys.stdout)


def deliver(report: Report, destinations: Destinations, options: Options, seconds: float | None = None) -> None:
    verbosity = options.get("verbose", 0) - options.get("quiet", 0)
    try:
        destinations.write(report)
    finally:
        print_report(console_for(destinations), make_console(sys.stderr), report, verbosity, seconds)

"""A progress bar, on a terminal only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opbench.report.terminal import make_console


@contextmanager
def progress_bar(total: int, enabled: bool = True) -> Iterator[Callable[[object], None]]:
    """Gives a function to call once for each finished item."""
    if not (enabled and total > 1 and sys.stderr.isatty()):
        yield lambda item: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    # No refresh thread: the runner forks.
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=make_console(sys.stderr),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task, drawn = bar.add_task("", total=total), time.monotonic()

        def advance(item: object) -> None:
            nonlocal drawn
            bar.advance(task)
            if time.monotonic() - drawn > 0.1:
                bar.refresh()
                drawn = time.monotonic()

        yield advance

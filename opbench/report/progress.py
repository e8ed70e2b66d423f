"""A progress line, on a terminal only: the cases done, and the blocks of a long one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opbench.arrays import blocks
from opbench.report.terminal import make_console

_REDRAW_SECONDS = 0.1
# A case that has run this long shows its blocks.
_LONG_SECONDS = 0.5


class _Line:
    def __init__(self, total: int) -> None:
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        # No refresh thread: the runner forks.
        self.bar = Progress(
            *(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")),
            console=make_console(sys.stderr),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self.bar.add_task("", total=total)
        self._drawn = self._advanced = time.monotonic()

    def advance(self, item: object) -> None:
        self.bar.advance(self._task)
        self._advanced = time.monotonic()
        self._draw("")

    def show_blocks(self, done: int, total: int) -> None:
        if time.monotonic() - self._advanced >= _LONG_SECONDS:
            self._draw(f"block {done + 1} of {total}" if total > 1 else "")

    def _draw(self, detail: str) -> None:
        if time.monotonic() - self._drawn >= _REDRAW_SECONDS:
            self.bar.update(self._task, description=detail, refresh=True)
            self._drawn = time.monotonic()


@contextmanager
def progress_bar(total: int, enabled: bool = True) -> Iterator[Callable[[object], None]]:
    """Gives a function to call once for each finished item."""
    if not (enabled and total and sys.stderr.isatty()):
        yield lambda item: None
        return
    line = _Line(total)
    with line.bar, blocks.watched(line.show_blocks):
        yield line.advance

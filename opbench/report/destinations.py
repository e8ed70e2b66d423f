"""Where reports go: checked before any work starts, and written whole or not at all."""

import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TextIO

from opbench.errors import OpbenchError
from opbench.judge.results import Report

# Each option's module has `render(report)`, which yields the text in parts.
_MODULES = {"--json": "json_report", "--junit-xml": "junit", "--markdown": "markdown", "--html": "html"}


class Destinations:
    def __init__(self, paths: Mapping[str, str | None]) -> None:
        """`paths` maps options to a path, to "-" for stdout, or to None."""
        self._paths = {key: "-" if path == "/dev/stdout" else path for key, path in paths.items() if path is not None}
        seen: dict[str, str] = {}
        for option, path in self._paths.items():
            other = seen.setdefault(path if path == "-" else os.path.realpath(path), option)
            if other != option:
                raise OpbenchError(f"{other} and {option} both write to {'stdout' if path == '-' else path}")
            if path != "-":
                _check_writable(option, Path(path))

    @property
    def uses_stdout(self) -> bool:
        return "-" in self._paths.values()

    def spare(self, inputs: Iterable[str | Path], but: str = "") -> None:
        """Refuse to write a report over a file that the command reads."""
        options = {os.path.realpath(path): key for key, path in self._paths.items() if path != "-" and key != but}
        for path in inputs if options else ():
            if os.path.isfile(path) and (option := options.get(os.path.realpath(path))):
                raise OpbenchError(f"{option} {self._paths[option]}: that file is an input of this command")

    def write(self, report: Report) -> None:
        """Every report that can be written is, even if another cannot."""
        problems: list[str] = []
        for option in sorted(self._paths, key=lambda option: self._paths[option] == "-"):
            try:
                self.write_text(option, import_module(f"opbench.report.{_MODULES[option]}").render(report))
            except OpbenchError as error:
                problems += error.problems
        if problems:
            raise OpbenchError(*problems)

    def write_text(self, option: str, parts: Iterable[str]) -> None:
        path = self._paths.get(option)
        if path == "-":
            try:
                sys.stdout.flush()
                sys.stdout.buffer.writelines(part.encode() for part in parts)
                sys.stdout.buffer.flush()
            except OSError as error:
                discard(sys.stdout)
                if not isinstance(error, BrokenPipeError):
                    raise OpbenchError(f"{option} -: cannot write: {error.strerror}") from None
        elif path is not None:
            try:
                _replace(Path(path), parts)
            except OSError as error:
                raise OpbenchError(f"{option} {path}: cannot write: {error.strerror}") from None


def discard(stream: TextIO) -> None:
    """Send the rest of a broken stream nowhere, or Python's last flush would change the exit code."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _check_writable(option: str, path: Path) -> None:
    if os.path.isdir(path):
        raise OpbenchError(f"{option} {path}: that is a folder; name a file")
    nearest = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if nearest != path and not nearest.is_dir():
        raise OpbenchError(f"{option} {path}: {nearest} is not a folder")
    try:
        if nearest != path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            path.resolve().unlink()
        elif not os.access(path, os.W_OK):
            raise PermissionError(13, "Permission denied")
    except OSError as error:
        raise OpbenchError(f"{option} {path}: cannot write: {error.strerror}") from None


def _replace(path: Path, parts: Iterable[str]) -> None:
    # A device, a pipe, or a file in a folder that is not ours can only be written in place.
    final = path.resolve()
    in_place = path.exists() and not (path.is_file() and os.access(final.parent, os.W_OK))
    target = path if in_place else final.with_name(f".opbench-{os.getpid()}.tmp")
    try:
        with open(target, "w", encoding="utf-8", newline="\n") as stream:
            stream.writelines(parts)
        if not in_place:
            os.replace(target, final)
    finally:
        if not in_place:
            target.unlink(missing_ok=True)

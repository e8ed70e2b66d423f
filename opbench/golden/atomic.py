"""Replacing a folder in one step, under a lock that dies with its process."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opbench.golden import manifest

# No id starts with a dot, so these never name a golden.
_NEW, _OLD, _LOCK = ".opbench-new-", ".opbench-old-", ".opbench-lock"


@contextmanager
def locked(root: Path, *, writing: bool) -> Iterator[None]:
    """One writer, or any number of readers. A reader goes on without a lock where it can have none."""
    try:
        descriptor = _lock(root, writing)
    except OSError:
        if writing:
            raise
        descriptor = None
    try:
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


if sys.platform == "win32":
    import msvcrt
    import time

    def _lock(root: Path, writing: bool) -> int:
        descriptor = os.open(root / _LOCK, os.O_RDWR | (os.O_CREAT if writing else 0))
        while True:
            with suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return descriptor
            time.sleep(0.05)

else:
    import fcntl

    def _lock(root: Path, writing: bool) -> int:
        def held(path: Path, flags: int) -> int:
            descriptor = os.open(path, flags, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
            except BaseException:
                os.close(descriptor)
                raise
            return descriptor

        # Locking the folder itself leaves nothing to commit. NFS locks only what is open for writing.
        if not (root / _LOCK).exists():
            with suppress(OSError):
                return held(root, os.O_RDONLY | os.O_DIRECTORY)
        return held(root / _LOCK, os.O_RDWR | os.O_CREAT if writing else os.O_RDONLY)


def current(folder: Path) -> Path:
    """Where a golden is: beside its place, if a replacement without `_exchange` was killed half way."""
    aside = folder.with_name(_OLD + folder.name)
    return aside if aside.is_dir() and not (folder / manifest.FILE).exists() else folder


def recover(root: Path) -> None:
    """Undo what killed updates left. Needs the writer's lock."""
    for left in [*root.glob(f"*/{_OLD}*"), *root.glob(f"*/{_NEW}*")]:
        _tidy(left.with_name(left.name.removeprefix(_OLD).removeprefix(_NEW)))


def _tidy(folder: Path) -> None:
    staged, aside = folder.with_name(_NEW + folder.name), folder.with_name(_OLD + folder.name)
    shutil.rmtree(staged, ignore_errors=True)
    if current(folder) == aside:
        shutil.rmtree(folder, ignore_errors=True)
        aside.rename(folder)
    elif aside.exists():
        _discard(aside, staged)


def _discard(aside: Path, trash: Path) -> None:
    # Renamed first, so that a half-deleted golden is never taken for one to put back.
    shutil.rmtree(aside.rename(trash), ignore_errors=True)


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that then takes the place of `folder`, or removes it if left empty. Needs the lock."""
    staged, aside = folder.with_name(_NEW + folder.name), folder.with_name(_OLD + folder.name)
    _tidy(folder)
    try:
        staged.mkdir(parents=True)
        yield staged
        for path, _, _ in os.walk(staged):
            _flush(path)
        is_empty = not any(staged.iterdir())
        if not folder.exists():
            staged.rename(folder)
        elif is_empty or not _exchange(staged, folder):
            _move_aside(folder, aside, staged / _OLD)
            if is_empty:
                staged.rmdir()
            else:
                staged.rename(folder)
            _discard(aside, staged)
        _flush(folder.parent)
    finally:
        _tidy(folder)


def _move_aside(folder: Path, aside: Path, scratch: Path) -> None:
    try:
        folder.rename(aside)
    except OSError as error:
        # overlayfs does not rename a folder that came with a container's image.
        if error.errno != errno.EXDEV:
            raise
        shutil.copytree(folder, scratch, symlinks=True)
        scratch.rename(aside)
        (folder / manifest.FILE).unlink(missing_ok=True)
        shutil.rmtree(folder)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False if the system or the file system cannot."""
    if os.name != "posix":
        return False
    libc, paths = ctypes.CDLL(None), (os.fsencode(first), os.fsencode(second))
    swap, working_folder = 2, -100
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(working_folder, paths[0], working_folder, paths[1], swap)
    return hasattr(libc, "renamex_np") and libc.renamex_np(*paths, swap) == 0


def _flush(folder: str | Path) -> None:
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Flushed, so that a full disk shows now and a power cut cannot leave the new name on an empty file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as stream:
        stream.writelines(parts)
        stream.flush()
        os.fsync(stream.fileno())


def keep_file(source: Path, target: Path) -> None:
    """The same file under a second name, or a copy where there are no hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def other_files(folder: Path, known: Collection[str]) -> list[str]:
    """The files and links below a folder that are not among the known ones."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, files in os.walk(folder, onerror=fail) if folder.exists() else ():
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(set(found) - set(known))

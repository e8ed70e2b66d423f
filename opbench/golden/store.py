"""Checking, updating and pruning a folder of goldens."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from opbench.arrays import blocks
from opbench.arrays.formats import FORMATS
from opbench.cases.case import Case
from opbench.cases.inputs import make_problem
from opbench.errors import CaseError, OpbenchError
from opbench.golden import atomic, manifest
from opbench.golden.encoding import Encoding, file_bytes, file_hash, tensor_hash
from opbench.golden.inventory import Finding, Fresh, survey
from opbench.golden.manifest import Manifest


@contextmanager
def _located(path: Path, failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OpbenchError(f"{path}: {failure}: {error.strerror or error}") from None


def _readable(folder: Path) -> Manifest | None:
    with suppress(manifest.Damaged):
        return manifest.read(folder)
    return None


def _check_request(root: Path, cases: Sequence[Case], encoding: Encoding) -> None:
    """Refuse before any work starts."""
    encoding.check_names(cases)
    with _located(root, "cannot read"):
        if root.exists() and not root.is_dir():
            raise OpbenchError(f"--dir {root}: not a folder")
        refused: list[str] = []
        for case in cases:
            try:
                _readable(atomic.current(root / case.id))
            except OpbenchError as error:
                refused += error.problems
    if refused:
        raise OpbenchError(*refused)


def _each(cases: Sequence[Case], encoding: Encoding, work: Callable[[Fresh], Finding]) -> Iterator[Finding]:
    for case in cases:
        if case.skip is not None:
            yield Finding(case.id, "skipped", (case.skip,))
            continue
        try:
            with blocks.using_threads(blocks.usable_cores()):
                finding = work(Fresh(case, make_problem(case), encoding.float64))
        except (CaseError, MemoryError) as error:
            finding = Finding(case.id, "error", (str(error) or "out of memory",))
        yield finding


def check(root: Path, cases: Sequence[Case], encoding: Encoding) -> Iterator[Finding]:
    """Writes nothing."""
    _check_request(root, cases, encoding)

    def check_one(fresh: Fresh) -> Finding:
        folder = root / fresh.case.id
        with _located(folder, "cannot read"), atomic.locked(root, writing=False):
            return survey(atomic.current(folder), fresh, encoding, adopt=True)

    return _each(cases, encoding, check_one)


def update(root: Path, cases: Sequence[Case], encoding: Encoding) -> Iterator[Finding]:
    encoding = replace(encoding, format=encoding.format or "npy")
    _check_request(root, cases, encoding)
    encoding.check_paths(cases)
    with _located(root, "cannot write"):
        root.mkdir(parents=True, exist_ok=True)
        with atomic.locked(root, writing=True):
            atomic.recover(root)

    def update_one(fresh: Fresh) -> Finding:
        folder = root / fresh.case.id
        # Computed before the lock is taken, so that two updates share the work of a folder.
        fresh.outputs  # noqa: B018
        with _located(folder, "cannot write, so it is left as it was"), atomic.locked(root, writing=True):
            found = survey(atomic.current(folder), fresh, encoding, adopt=False)
            if found.status == "ok":
                return replace(found, status="unchanged")
            kept = _write(folder, fresh, encoding)
        status = "new" if found.status == "missing" else "changed"
        return replace(found, status=status, reasons=found.reasons + _kept_note(kept))

    return _each(cases, encoding, update_one)


def _kept_note(kept: Sequence[str]) -> tuple[str, ...]:
    more = f" and {len(kept) - 3} more" if len(kept) > 3 else ""
    return (f"kept {', '.join(kept[:3])}{more}, which the manifest does not list",) if kept else ()


def _write(folder: Path, fresh: Fresh, encoding: Encoding) -> list[str]:
    """Returns the files that were not opbench's, and stay."""
    if folder.is_symlink() or folder.is_file():
        raise OpbenchError(f"{folder}: a link or a file is in the golden's place; move it away")
    case, file_format = fresh.case, encoding.format or "npy"
    records = {
        name: replace(record, sha256=tensor_hash(fresh.tensor(name), file_format, record))
        for name, record in encoding.records(case).items()
    }
    new = Manifest(case.id, file_format, manifest.describe(case), records)
    with atomic.replacing(folder) as staged:
        old = _readable(folder)
        for name, record in records.items():
            present = folder / record.file
            if not present.is_symlink() and file_hash(present) == record.sha256:
                atomic.keep_file(present, staged / record.file)
            else:
                parts = file_bytes(fresh.tensor(name), file_format, FORMATS[record.file_dtype])
                atomic.write_file(staged / record.file, parts)
        atomic.write_file(staged / manifest.FILE, [new.text().encode()])
        return _keep_others(folder, staged, new.files | (old.files if old else set()))


def _keep_others(folder: Path, staged: Path, own: Collection[str]) -> list[str]:
    others = atomic.other_files(folder, own)
    for file in others:
        if (staged / file).exists():
            raise OpbenchError(f"{folder / file} is in the way of the golden's own files; move it away")
        atomic.keep_file(folder / file, staged / file)
    return others


def prune(root: Path, named: Collection[str]) -> Iterator[Finding]:
    """Remove the goldens that no id names. Only a manifest that lies where opbench put it marks a golden."""
    with _located(root, "cannot prune"), atomic.locked(root, writing=True):
        for folder in sorted(path.parent for path in root.glob(f"*/*/{manifest.FILE}")):
            identifier = folder.relative_to(root).as_posix()
            if identifier in named or folder.is_symlink() or folder.parent.is_symlink():
                continue
            try:
                stored = _readable(folder)
            except OpbenchError as error:
                yield Finding(identifier, "kept", error.problems)
                continue
            if stored is None or stored.id != identifier:
                continue
            with atomic.replacing(folder) as staged:
                kept = _keep_others(folder, staged, stored.files)
            with suppress(OSError):
                folder.parent.rmdir()
            yield Finding(identifier, "pruned", _kept_note(kept))

"""The names and the bytes of a golden's tensor files."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path, PurePosixPath

from opbench.arrays import blocks
from opbench.arrays.files import convert, little_endian
from opbench.arrays.formats import FLOAT32, FLOAT64, FORMATS, Array, Format
from opbench.arrays.layout import golden_file, input_file, output_file
from opbench.cases.case import Case
from opbench.errors import OpbenchError, shorten, suggest
from opbench.golden import manifest
from opbench.golden.manifest import Record


@dataclass(frozen=True)
class Encoding:
    """The options that say how goldens are stored."""

    # None is npy to an update, and whatever is there to a check.
    format: str | None = None
    float64: bool = False
    # From --file: a tensor's name to the path of its file.
    files: Mapping[str, str] = field(default_factory=dict)

    def records(self, case: Case) -> dict[str, Record]:
        """Each tensor's file, without its hash."""
        return {name: self._record(case, name) for name in (*case.inputs, *case.tolerances)}

    def _record(self, case: Case, name: str) -> Record:
        slot, is_input, is_raw = case.slots[name], name in case.inputs, self.format == "bin"
        file = f"{name}.npy" if not is_raw else input_file(name) if is_input else golden_file(name)
        fmt = slot.format if is_raw or slot.format.is_in_numpy else FLOAT32
        fmt = FLOAT64 if self.float64 and not is_input and fmt.is_float else fmt
        return Record(
            "input" if is_input else "output", slot.format.name, slot.shape, self.files.get(name, file), fmt.name, ""
        )

    def check_names(self, cases: Sequence[Case]) -> None:
        names = dict.fromkeys(name for case in cases for name in (*case.inputs, *case.tolerances))
        for name in self.files:
            if cases and name not in names:
                raise OpbenchError(f"--file: no selected case has a tensor {shorten(name)}; {suggest(name, names)}")

    def check_paths(self, cases: Sequence[Case]) -> None:
        """Refuse a --file that would mislead, or take another file's place."""
        for name, path in self.files.items():
            if path.lower().endswith(".npy") == (self.format == "bin"):
                remedy = (
                    "raw files cannot end in .npy" if self.format == "bin" else "end it in .npy, or add --format bin"
                )
                raise OpbenchError(f"--file {name}={path}: {remedy}")
        for case in cases if self.files else ():
            paths = {"the manifest": manifest.FILE} | {name: each.file for name, each in self.records(case).items()}
            for (name, path), (other, its_path) in permutations(paths.items(), 2):
                if {name, other} & {*self.files} and PurePosixPath(path.lower()).is_relative_to(its_path.lower()):
                    raise OpbenchError(f"--file: {path} ({name}) and {its_path} ({other}) cannot both exist")

    def warnings(self, cases: Sequence[Case]) -> Iterator[str]:
        for name, path in self.files.items():
            if path[:-4] == output_file(name)[:-4] and any(name in case.tolerances for case in cases):
                yield f"the expected {name} is at {path}, where a kernel's output goes; dump: will not read it"


def file_bytes(stored: Array, file_format: str, file_dtype: Format) -> Iterator[bytes | memoryview]:
    """A tensor's file in parts. The header is made here so that no hash depends on NumPy's version."""
    if file_format == "npy":
        dtype = file_dtype.storage.newbyteorder("<")
        header = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {stored.shape}, }}"
        header += " " * (-(len(header) + 11) % 64) + "\n"
        yield b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()
    flat = stored.reshape(-1)
    for span in blocks.spans(flat.size, 4 * blocks.BLOCK_ELEMENTS):
        yield little_endian(convert(flat[span], file_dtype)).data


def tensor_hash(stored: Array, file_format: str, record: Record) -> str:
    """The SHA-256 that the record's file would have if it held this tensor."""
    digest = hashlib.sha256()
    for part in file_bytes(stored, file_format, FORMATS[record.file_dtype]):
        digest.update(part)
    return digest.hexdigest()


def file_hash(path: Path) -> str | None:
    """None if there is no such file."""
    if not path.is_file():
        return None
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

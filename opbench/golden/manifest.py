"""What a golden's manifest.json says, and how it is read and written."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from opbench.arrays.formats import TENSOR_FORMATS, Shape
from opbench.arrays.layout import stays_inside
from opbench.cases.case import Case, Input
from opbench.errors import OpbenchError

FILE = "manifest.json"
VERSION = 1
_LARGEST = 1 << 20


class Damaged(Exception):
    """The manifest is there, but is not one that opbench wrote."""


@dataclass(frozen=True)
class Record:
    """One tensor's file."""

    role: Literal["input", "output"]
    dtype: str
    shape: Shape
    # Relative to the golden's folder.
    file: str
    # Wider than `dtype` for a float that NumPy lacks in a .npy file, and for outputs under --float64.
    file_dtype: str
    # Of the whole file.
    sha256: str

    def __post_init__(self) -> None:
        if not ({self.dtype, self.file_dtype} <= TENSOR_FORMATS.keys() and min(self.shape, default=0) >= 0):
            raise ValueError("not a tensor's dtype and shape")


@dataclass(frozen=True)
class Manifest:
    id: str
    format: str
    case: dict[str, Any]
    tensors: dict[str, Record]

    def __post_init__(self) -> None:
        files = [record.file for record in self.tensors.values()]
        if self.format not in ("npy", "bin") or not all(stays_inside(file) and file.encode() for file in files):
            raise ValueError("not a golden's files")

    @property
    def files(self) -> set[str]:
        return {FILE, *(record.file for record in self.tensors.values())}

    def text(self) -> str:
        """A setting or a tensor a line, so that a diff reads well."""

        def block(entries: Mapping[str, Any]) -> str:
            lines = (f"    {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in entries.items())
            return "{\n" + ",\n".join(lines) + "\n  }"

        head = {"version": VERSION, "written_by": "opbench", "id": self.id, "format": self.format}
        parts = {key: json.dumps(value) for key, value in head.items()}
        parts |= {"case": block(self.case), "tensors": block({name: asdict(x) for name, x in self.tensors.items()})}
        return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in parts.items()) + "\n}\n"


def _strict(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _source(source: Input, shape: Shape) -> dict[str, Any]:
    if source.dist:
        repeated = list(source.view(shape).repeated_axes)
        parameters = {key: _strict(value) for key, value in source.parameters.items()}
        return {"dist": source.dist, **parameters, **({"repeated_axes": repeated} if repeated else {})}
    return {"source": "derived" if source.is_derived else "file" if source.file else "values"}


def describe(case: Case) -> dict[str, Any]:
    """Everything that decides a case's tensors, with its defaults filled in, and nothing else."""
    dtypes = {name: {"dtype": slot.format.name} for name, slot in case.slots.items()}
    return {
        "op": case.op.name,
        "shape": list(case.shape),
        "dtype": case.dtype.name,
        **{name: _strict(value) for name, value in case.op.spoken(case.attributes).items()},
        "seed": case.seed,
        **({"sizes": dict(case.sizes)} if case.sizes else {}),
        "inputs": {
            name: _source(source, case.slots[name].shape) | dtypes[name] for name, source in case.inputs.items()
        },
        "outputs": {name: dtypes[name] for name in case.tolerances},
        "precision": {"overflow": case.precision.overflow or "inf"},
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Each setting that differs between two descriptions, as a dotted key."""
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from differences(before, after, f"{prefix}{key}.")
        elif key not in old or key not in new:
            yield f"{prefix}{key} {'added' if key in new else 'removed'}"
        elif before != after:
            yield f"{prefix}{key} was {before}, is {after}"


def read(folder: Path) -> Manifest | None:
    """None if there is none. One of a newer version is an OpbenchError, since nothing may be assumed about it."""
    path = folder / FILE
    try:
        if not path.is_file():
            return None
        with open(path, "rb") as stream:
            data = json.loads(stream.read(_LARGEST))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OpbenchError(f"{path}: cannot read: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{FILE} is not valid JSON") from None
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is int and version > VERSION:
        raise OpbenchError(
            f"{path}: manifest version {version} is newer than this opbench's {VERSION}; upgrade opbench"
        )
    import msgspec

    with suppress(msgspec.ValidationError, UnicodeError):
        if version == VERSION and data.get("written_by") == "opbench":
            return msgspec.convert(data, Manifest)
    raise Damaged(f"{FILE} does not have the fields of a golden's manifest")

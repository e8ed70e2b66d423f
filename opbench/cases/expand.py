"""From an entry to its cases: one for each combination of its lists."""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from opbench.cases import fields
from opbench.cases.case import Case, Sim, value_text
from opbench.cases.entries import Entry
from opbench.errors import OpbenchError, shorten
from opbench.formats import TENSOR_FORMATS, Format, Precision, Shape
from opbench.machine.chips import CHIPS, Settings
from opbench.ops.spec import ShapeError, Slot
from opbench.tensors.files import open_tensor, same_elements, shape_text

_SAFE_NAME = re.compile(r"\w[\w.+=-]*")
_SAFE_VALUE = re.compile(r"[\w.+-]+")
# The part of an id after the operator is a folder's name, with room for a temporary suffix.
_LONGEST_ID = 220


def _combinations(lists: Mapping[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


def _precision(stated: Mapping[str, str]) -> Precision:
    compute = stated.get("compute", "float32")
    modes = {key: stated[key] for key in ("rounding", "overflow", "statistics") if key in stated}
    return Precision(TENSOR_FORMATS[compute], TENSOR_FORMATS[stated.get("accumulate", compute)], **modes)


def _sim(entry: Entry, given: dict[str, Any], promised: Mapping[str, str]) -> Sim:
    op = entry.op
    chip = CHIPS[given.get("chip", op.chips[0].name)]
    inherited = {**promised, **({"overflow": "saturate"} if chip.always_saturates else {})}
    overrides = {key: value for key, value in given.items() if key in fields.PRECISION}
    precision = _precision({**inherited, **overrides})
    defaults: dict[str, Any] = {
        "algorithm": next(iter(op.algorithms), ""),
        "tmp_bytes": None,
        "pad": True,
        "reuse_source": False,
    }
    settings = Settings(chip, cores=given.get("cores"), **{key: given.get(key, each) for key, each in defaults.items()})
    defaults |= {"chip": op.chips[0].name, "cores": chip.cores}

    def is_default(key: str) -> bool:
        if key in overrides:
            return precision == _precision({**inherited, **{k: v for k, v in overrides.items() if k != key}})
        return given[key] in (None, defaults.get(key))

    stated = {key: value for key, value in given.items() if not is_default(key)}
    return Sim(settings, precision, given.get("fault"), entry.get("sim", "xfail"), stated)


def _name(entry: Entry) -> str:
    name = entry.get("name")
    if name is None:
        stem = Path(entry.origin.source).stem if entry.origin.line else "case"
        return re.sub(r"[^\w.+=-]+", "_", stem).strip("_").lstrip(".+=-") or "case"
    if not _SAFE_NAME.fullmatch(name):
        allowed = "letters, digits and _ . + = -, starting with a letter or digit"
        entry.report(("name",), f"name: {shorten(name)} would not be safe in a shell or a path; use {allowed}")
    return name


def _slots(entry: Entry, shapes: Mapping[str, Shape], dtype: Format) -> dict[str, Slot]:
    slots = {}
    for role, tensors in (("inputs", entry.op.inputs), ("outputs", entry.op.outputs)):
        for tensor in tensors:
            fmt = TENSOR_FORMATS[entry.get(role, tensor.name, "dtype", default=dtype.name)]
            slots[tensor.name] = Slot(shapes[tensor.name], fmt)
    for name, source in entry.inputs.items():
        path, shape = ("inputs", name), shapes[name]
        if source.values is not None and not same_elements(source.values.shape, shape):
            found = shape_text(source.values.shape)
            entry.report((*path, "values"), f"inputs.{name} has shape {shape_text(shape)}, but its values are {found}")
        if source.dist == "impulse" and not -len(shape) <= source.parameters["axis"] < len(shape):
            entry.report((*path, "axis"), f"inputs.{name}: its shape {shape_text(shape)} has no such axis")
        if source.file is not None:
            try:
                open_tensor(source.file, slots[name].format, shape)
            except OpbenchError as error:
                entry.report((*path, "file"), f"inputs.{name}: {error}")
    return slots


def case_id(entry: Entry, name: str, dtype: str, shape: Shape, differing: list[tuple[str, Any]]) -> str:
    parts = [name, dtype, "x".join(map(str, shape))]
    for key, value in sorted(differing, key=lambda item: item[0]):
        text = value_text(value)
        if not _SAFE_VALUE.fullmatch(text):
            entry.report((), f"{key}: {shorten(text)} would not be safe in an id; use letters, digits and _ . + -")
        parts.append(f"{key}={text}")
    tail = "-".join(parts)
    if len(tail.encode(errors="replace")) > _LONGEST_ID:
        entry.report(("name",), f"the id {shorten(tail)} is longer than {_LONGEST_ID} bytes; shorten the name")
    return f"{entry.op.name}/{tail}"


def expand(entry: Entry) -> Iterator[Case]:
    op, name, sizes, promised = entry.op, _name(entry), entry.under("sizes"), entry.under("precision")
    sims = [_sim(entry, given, promised) for given in _combinations(entry.sim)]
    listed = entry.under("outputs")
    shared: dict[str, Any] = {
        "name": name,
        "op": op,
        "sizes": sizes,
        "inputs": entry.inputs,
        "tolerances": entry.tolerances,
        "required": frozenset(t.name for t in op.outputs if listed.get(t.name, not t.optional)),
        "precision": _precision(promised),
        "stated_precision": promised,
        "may_overwrite": entry.get("may_overwrite", default=()),
        "tags": entry.get("tags", default=()),
        "skip": entry.get("skip"),
        "xfail": entry.get("xfail"),
        "origin": entry.origin,
    }
    for shape, attributes in itertools.product(entry.get("shape", default=()), _combinations(entry.attributes)):
        try:
            shapes = op.shapes(op, shape, attributes, sizes)
        except ShapeError as error:
            entry.report(("shape",), f"shape {shape_text(shape)}: {error}")
            continue
        changed = [
            (each.name, attributes[each.name]) for each in op.attributes if attributes[each.name] != each.default
        ]
        for dtype in map(TENSOR_FORMATS.__getitem__, entry.get("dtype", default=())):
            slots = _slots(entry, shapes, dtype)
            for sim, seed in itertools.product(sims, entry.get("seed", default=(0,))):
                differing = [*changed, *sim.stated.items(), *([("seed", seed)] if seed else [])]
                identifier = case_id(entry, name, dtype.name, shape, differing)
                yield Case(
                    identifier,
                    shape=shape,
                    dtype=dtype,
                    attributes=attributes,
                    seed=seed,
                    slots=slots,
                    sim=sim,
                    **shared,
                )

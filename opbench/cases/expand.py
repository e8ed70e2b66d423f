"""From an entry to its cases: one for each combination of its lists."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from opbench.arrays.files import open_tensor, same_elements, shape_text
from opbench.arrays.formats import TENSOR_FORMATS, Format, Shape
from opbench.cases import fields
from opbench.cases.case import Case, Sim, value_text
from opbench.cases.entries import Entry
from opbench.cases.layers import ATTRIBUTE
from opbench.errors import OpbenchError, shorten
from opbench.formula.operator import Operator, ShapeError, Slot
from opbench.formula.precision import Precision
from opbench.sim.chips import CHIPS, Settings

_SAFE_NAME = re.compile(r"\w[\w.+=-]*")
_SAFE_VALUE = re.compile(r"[\w.+-]+")
# The part of an id after the operator is a folder's name, with room for a temporary suffix.
_LONGEST_ID = 220
# A mapping as a cache's key.
_Items = tuple[tuple[str, Any], ...]


def _combinations(lists: Mapping[str, tuple[Any, ...]]) -> list[dict[str, Any]]:
    return [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]


@lru_cache(maxsize=256)
def _sim(op: Operator, given_items: _Items, promised_items: _Items, xfail: str | None) -> Sim:
    given, promised = dict(given_items), dict(promised_items)
    default_chip = next(iter(op.chips or CHIPS))
    chip = CHIPS[given.get("chip", default_chip)]
    inherited = {**promised, **({"overflow": "saturate"} if chip.always_saturates else {})}
    overrides = {key: value for key, value in given.items() if key in fields.PRECISION}
    precision = Precision.stated({**inherited, **overrides})
    defaults: dict[str, Any] = {
        "algorithm": next(iter(op.algorithms), ""),
        "tmp_bytes": None,
        "pad": True,
        "reuse_source": False,
    }
    settings = Settings(chip, cores=given.get("cores"), **{key: given.get(key, each) for key, each in defaults.items()})
    defaults |= {"chip": default_chip, "cores": chip.cores}

    def is_default(key: str) -> bool:
        if key in overrides:
            without = {"overflow": "inf", **inherited, **{k: v for k, v in overrides.items() if k != key}}
            return Precision.stated(without) == Precision.stated({**without, key: given[key]})
        return given[key] in (None, defaults.get(key))

    stated = {key: value for key, value in given.items() if not is_default(key)}
    return Sim(settings, precision, given.get("fault"), xfail, stated)


def _made_safe(name: str) -> str:
    return re.sub(r"[^\w.+=-]+", "_", name).strip("_").lstrip(".+=-") or "case"


@lru_cache(maxsize=16)
def _safe_stem(source: str) -> str:
    # macOS spells an accent in a file's name as two characters, and ids must be the same everywhere.
    return _made_safe(unicodedata.normalize("NFC", Path(source).stem))


def _name(entry: Entry) -> str:
    name = entry.get("name")
    if name is None:
        return _safe_stem(entry.origin.source) if entry.origin.line else "case"
    if not _SAFE_NAME.fullmatch(name):
        allowed = f"letters, digits and _ . + = -, such as {shorten(_made_safe(name))}"
        entry.report(("name",), f"name: {shorten(name)} would not be safe in a shell or a path; use {allowed}")
    return name


@lru_cache(maxsize=256)
def _slot(shape: Shape, dtype: str) -> Slot:
    return Slot(shape, TENSOR_FORMATS[dtype])


def _slots(entry: Entry, shapes: Mapping[str, Shape], dtype: Format) -> dict[str, Slot]:
    slots = {}
    for role, tensors in (("inputs", entry.op.inputs), ("outputs", entry.op.outputs)):
        for tensor in tensors:
            own = entry.under(role, tensor.name).get("dtype")
            slots[tensor.name] = _slot(shapes[tensor.name], own or dtype.name)
    for name, source in entry.inputs.items():
        path, shape = ("inputs", name), shapes[name]
        if source.values is not None and not same_elements(source.values.shape, shape):
            found = shape_text(source.values.shape)
            entry.report((*path, "values"), f"inputs.{name} has shape {shape_text(shape)}, but its values are {found}")
        if source.dist == "impulse" and not -len(shape) <= source.parameters["axis"] < len(shape):
            entry.report(
                (*path, "axis"), f"inputs.{name}: shape {shape_text(shape)} has no axis {source.parameters['axis']}"
            )
        if source.file is not None:
            try:
                open_tensor(source.file, slots[name].format, shape)
            except OpbenchError as error:
                entry.report((*path, "file"), f"inputs.{name}: {error}")
    return slots


def _case_id(entry: Entry, name: str, dtype: str, shape: Shape, differing: list[tuple[str, Any]]) -> str:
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
    sims = [
        _sim(op, tuple(given.items()), tuple(promised.items()), entry.get("sim", "xfail"))
        for given in _combinations(entry.sim)
    ]
    listed = entry.under("outputs")
    shared: dict[str, Any] = {
        "name": name,
        "op": op,
        "sizes": sizes,
        "inputs": entry.inputs,
        "tolerances": entry.tolerances,
        "required": frozenset(t.name for t in op.outputs if listed.get(t.name, not t.optional)),
        "precision": Precision.stated(promised),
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
            # An error about an attribute starts with its name.
            blamed = [key for key in entry.under(ATTRIBUTE) if fields.attribute_name(op, key) == str(error).split()[0]]
            entry.report((ATTRIBUTE, blamed[0]) if blamed else ("shape",), f"shape {shape_text(shape)}: {error}")
            continue
        changed = [
            (each.name, attributes[each.name]) for each in op.attributes if attributes[each.name] != each.default
        ]
        for dtype in map(TENSOR_FORMATS.__getitem__, entry.get("dtype", default=())):
            slots = _slots(entry, shapes, dtype)
            for sim, seed in itertools.product(sims, entry.get("seed", default=(0,))):
                differing = [*changed, *sim.stated.items(), *([("seed", seed)] if seed else [])]
                identifier = _case_id(entry, name, dtype.name, shape, differing)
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

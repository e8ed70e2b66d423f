"""One entry of a case file, merged with its defaults and checked against its operator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path as FilePath
from typing import Any

from opbench import ops
from opbench.arrays.generate import DISTRIBUTIONS
from opbench.cases import fields
from opbench.cases.case import Input, Origin
from opbench.cases.kinds import bare, choice
from opbench.cases.layers import ATTRIBUTE, INVALID, Layer, Path, Setting, read_value, unknown_key
from opbench.cases.nodes import Node, Place, Problems
from opbench.errors import shorten, suggest
from opbench.formula.operator import Operator
from opbench.judge.rules import Tolerance

_NORMAL = Input("normal", {key: value for key, value in DISTRIBUTIONS["normal"].items() if value is not None})
_DERIVED = Input()


def find_operator(name: str, user_ops: Mapping[str, Operator]) -> Operator | None:
    """A user's operator comes first, so that a later built-in of the same name cannot displace it."""
    if name in user_ops:
        return user_ops[name]
    for each, op in user_ops.items():
        if bare(each) == bare(name):
            return op
    return next((ops.builtin(each) for each in ops.builtin_names() if bare(each) == bare(name)), None)


def unknown_operator(name: str, user_ops: Mapping[str, Operator]) -> str:
    choices = suggest(name, [*ops.builtin_names(), *user_ops])
    return f"unknown operator {shorten(name)}; {choices}; your own operators load with --ops FILE.py"


@lru_cache(maxsize=1024)
def _unknown_case_key(typed: str, op: Operator) -> str:
    """Cached, as one wrong default is met again in every entry."""
    known = [*(attribute.name for attribute in op.attributes), *fields.CASE.fields, "cases"]
    return unknown_key(typed, f" for {op.name}", known)


def _unknown_parameter(key: str, source: str) -> str:
    if source not in DISTRIBUTIONS:
        return f"'{key}' is for a dist, and cannot go with {source}"
    owners = " or ".join(dist for dist, parameters in DISTRIBUTIONS.items() if key in parameters)
    return f"{source} has no parameter '{key}', only {', '.join(DISTRIBUTIONS[source])}; '{key}' is for dist: {owners}"


def misfit(op: Operator, path: Path, setting: Setting) -> str | None:
    """Why this operator has no use for a setting, if so."""
    if path[0] == ATTRIBUTE and fields.attribute_name(op, path[1]) is None:
        if path[1] == "cases":
            return "cases: belongs at the top level of a file only"
        return _unknown_case_key(path[1], op)
    if path[0] in ("inputs", "outputs"):
        names = [tensor.name for tensor in getattr(op, path[0])]
        if path[1] not in names:
            return f"{op.name} has no {path[0][:-1]} {shorten(path[1])}; {suggest(path[1], names)}"
    if path[0] == "sizes":
        axes = op.size_names
        if not axes:
            return f"sizes: {op.name} has no free size; its shape fixes every axis"
        if path[1] not in axes:
            return f"{op.name} has no free size {shorten(path[1])}; {suggest(path[1], sorted(axes))}"
    if path == ("sim", "algorithm") and setting.value is not INVALID:
        for name in setting.value:
            if bare(name) not in map(bare, op.algorithms):
                return f"{op.name} has no algorithm {shorten(name)}; {suggest(name, op.algorithms)}"
    return None


@dataclass
class Entry:
    """Everything that the cases of one entry share, and the lists that they are the combinations of."""

    op: Operator
    layer: Layer
    origin: Origin
    problems: Problems
    attributes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    sim: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    inputs: dict[str, Input] = field(default_factory=dict)
    tolerances: dict[str, Tolerance] = field(default_factory=dict)

    def get(self, *path: str, default: Any = None) -> Any:
        setting = self.layer.get(path)
        return default if setting is None or setting.value is INVALID else setting.value

    @cached_property
    def _children(self) -> dict[Path, dict[str, Any]]:
        children: dict[Path, dict[str, Any]] = {}
        for path, setting in self.layer.items():
            if setting.value is not INVALID:
                children.setdefault(path[:-1], {})[path[-1]] = setting.value
        return children

    def under(self, *path: str) -> dict[str, Any]:
        """The valid settings directly below a path."""
        return self._children.get(path) or {}

    def place(self, *path: str) -> Place:
        setting = self.layer.get(path)
        return Place(self.origin.source, self.origin.line) if setting is None else setting.place

    def report(self, path: Path, message: str) -> None:
        self.problems.add(self.place(*path), message)

    def resolve(self) -> None:
        for path, setting in list(self.layer.items()):
            if reason := misfit(self.op, path, setting):
                del self.layer[path]
                if len(path) < 3:
                    self.problems.add(setting.place, reason)
        self._resolve_attributes()
        self.sim = {key: values for key, values in self.under("sim").items() if key != "xfail"}
        if "algorithm" in self.sim:
            self.sim["algorithm"] = tuple(choice(self.op.algorithms).read(Node(each)) for each in self.sim["algorithm"])
        self.inputs = {tensor.name: self._input(tensor.name, tensor.derive is not None) for tensor in self.op.inputs}
        for name in self.get("may_overwrite", default=()):
            if name not in self.inputs:
                message = f"may_overwrite: {self.op.name} has no input {shorten(name)}; {suggest(name, self.inputs)}"
                self.report(("may_overwrite",), message)
        shared = self._tolerance((), Tolerance())
        for tensor in self.op.outputs:
            path = ("outputs", tensor.name)
            if self.get(*path, default=True):
                self.tolerances[tensor.name] = self._tolerance(path, shared) if path in self.layer else shared
        if all(tensor.optional for tensor in self.op.outputs if tensor.name in self.tolerances):
            self.report(("outputs", self.op.outputs[0].name), "outputs: at least one required output must stay on")

    def _resolve_attributes(self) -> None:
        given: dict[str, tuple[Any, ...]] = {}
        for typed, node in self.under(ATTRIBUTE).items():
            name, place = fields.attribute_name(self.op, typed), self.place(ATTRIBUTE, typed)
            attribute = next(each for each in self.op.attributes if each.name == name)
            if attribute.name in given:
                self.problems.add(place, f"the key {shorten(typed)} repeats the attribute {attribute.name}; keep one")
            values = read_value(fields.attribute_kind(attribute), node, (typed,), place, self.problems)
            given[attribute.name] = (attribute.default,) if values is INVALID else values
        self.attributes = {each.name: given.get(each.name, (each.default,)) for each in self.op.attributes}

    def _input(self, name: str, can_derive: bool) -> Input:
        path = ("inputs", name)
        if path not in self.layer:
            return _DERIVED if can_derive else _NORMAL
        given = self.under(*path)
        layout = given.get("layout", "contiguous")
        parameters = {key: value for key, value in given.items() if key in fields.PARAMETERS}
        if any((*path, source) in self.layer and source not in given for source in fields.SOURCES):
            return Input("normal", layout=layout)
        source = next((key for key in ("values", "file") if key in given), given.get("dist", "normal"))
        defaults = DISTRIBUTIONS.get(source, {})
        for key in parameters:
            if key not in defaults:
                self.report((*path, key), f"inputs.{name}: {_unknown_parameter(key, source)}")
        if "values" in given:
            return Input(values=given["values"], layout=layout)
        if "file" in given:
            # Relative to the case file, or to the working folder when it came from --set or from Python.
            place = self.place(*path, "file")
            folder = FilePath(place.source).parent if place.line else FilePath()
            return Input(file=folder / given["file"].replace("\\", "/"), layout=layout)
        if can_derive and not parameters and "dist" not in given:
            return Input(layout=layout)
        whole = {key: parameters.get(key, default) for key, default in defaults.items()}
        self._check_parameters(path, source, whole)
        return Input(source, {key: value for key, value in whole.items() if value is not None}, layout=layout)

    def _check_parameters(self, path: Path, dist: str, parameters: dict[str, Any]) -> None:
        prefix, low, high = f"inputs.{path[1]}: {dist}", parameters.get("low"), parameters.get("high")
        if missing := [key for key, value in parameters.items() if value is None and (*path, key) not in self.layer]:
            self.report((*path, "dist"), f"{prefix} needs {' and '.join(missing)}")
        elif low is None or high is None:
            return
        elif dist != "linspace" and low > high:
            self.report((*path, "low"), f"{prefix} needs low <= high, found {low:g} and {high:g}")
        elif dist == "integers" and not (low.is_integer() and high.is_integer()):
            self.report((*path, "low"), f"{prefix} needs whole numbers for low and high")

    def _tolerance(self, path: Path, inherited: Tolerance) -> Tolerance:
        stated = {key: (*path, key) in self.layer for key in fields.TOLERANCE}
        if stated["rtol"] != stated["atol"]:
            present, absent = ("rtol", "atol") if stated["rtol"] else ("atol", "rtol")
            self.report((*path, present), f"{present} is given without {absent}; give both")
        name = "fixed" if stated["rtol"] else self.get(*path, "tolerance", default=inherited.name)
        base = Tolerance() if stated["tolerance"] else inherited
        rtol, atol, ratio = (
            self.get(*path, key, default=getattr(base, key)) for key in ("rtol", "atol", "mismatch_ratio")
        )
        if stated["mismatch_ratio"] and name not in ("auto", "fixed"):
            self.report((*path, "mismatch_ratio"), f"the standard {name} has its own share; remove mismatch_ratio")
        return Tolerance(name, rtol, atol, ratio)

"""The types of the values in a case file. Each reads a node, and describes itself as JSON Schema."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from opbench.cases.nodes import Node
from opbench.errors import shorten, suggest
from opbench.formats import TENSOR_FORMATS, Array, Shape
from opbench.tensors.files import MAX_RANK

_NUMBER = r"[-+]?(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?"
_NON_FINITE = r"[-+]?\.?([iI][nN][fF]([iI][nN][iI][tT][yY])?|[nN][aA][nN])"
_IS_NUMBER, _IS_NON_FINITE = re.compile(_NUMBER).fullmatch, re.compile(_NON_FINITE).fullmatch
_IS_INTEGER = re.compile(r"[-+]?\d[\d_]{0,39}").fullmatch
_SHAPE_SEPARATOR = re.compile(r"\s*[xX\u00d7*,]\s*|\s+")
_WHOLE_SHAPE = re.compile(r"\d\s*[xX\u00d7*,)]")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
DTYPE_SPELLINGS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
}


class Invalid(Exception):
    """A value that its key cannot take."""

    def __init__(self, node: Node, message: str) -> None:
        super().__init__(message)
        self.line = node.line


@dataclass(frozen=True)
class Kind:
    read: Callable[[Node], Any]
    schema: Mapping[str, Any]


def _text(node: Node, wanted: str = "text") -> str:
    if not isinstance(node.value, str):
        raise Invalid(node, f"expected {wanted}, found {node.describe()}")
    return node.value.strip()


def _float(node: Node) -> float:
    text = _text(node, "a number").replace("\u2212", "-")
    if _IS_NUMBER(text):
        return float(text.replace("_", ""))
    if _IS_NON_FINITE(text):
        return float(text.replace(".", ""))
    raise Invalid(node, f"expected a number, found {node.describe()}")


def _within(node: Node, value: float, low: float | None, high: float | None) -> None:
    if low is not None and value < low:
        raise Invalid(node, f"must be at least {low:g}, found {node.describe()}")
    if high is not None and value > high:
        raise Invalid(node, f"must be at most {high:g}, found {node.describe()}")


def _limits(low: float | None, high: float | None) -> dict[str, float]:
    return {key: value for key, value in (("minimum", low), ("maximum", high)) if value is not None}


def number(low: float | None = None, high: float | None = None, *, finite: bool = True) -> Kind:
    def read(node: Node) -> float:
        value = _float(node)
        if finite and not math.isfinite(value):
            raise Invalid(node, f"must be finite, found {node.describe()}")
        _within(node, value, low, high)
        return value

    # Many YAML readers take 1e-5 for text.
    pattern = f"^({_NUMBER})$" if finite else f"^({_NUMBER}|{_NON_FINITE})$"
    return Kind(read, {"type": ["number", "string"], "pattern": pattern, **_limits(low, high)})


def integer(low: int | None = None) -> Kind:
    def read(node: Node) -> int:
        text = _text(node, "a whole number").replace("\u2212", "-")
        if _IS_INTEGER(text):
            value = int(text.replace("_", ""))
        elif _IS_NUMBER(text) and _float(node).is_integer() and abs(_float(node)) < 2**53:
            value = int(_float(node))
        else:
            raise Invalid(node, f"expected a whole number, found {node.describe()}")
        _within(node, value, low, None)
        return value

    return Kind(read, {"type": "integer", **_limits(low, None)})


def _flag(node: Node) -> bool:
    text = _text(node, "true or false").lower()
    if text not in _FLAGS:
        raise Invalid(node, f"expected true or false, found {node.describe()}")
    return _FLAGS[text]


def choice(choices: Collection[str], spellings: Mapping[str, str] | None = None, prefixes: str = "") -> Kind:
    """One of `choices`, whatever its case, hyphens and underscores."""
    known = {bare(text): meaning for text, meaning in {**(spellings or {}), **{c: c for c in choices}}.items()}

    def read(node: Node) -> str:
        text = _text(node, "one of " + ", ".join(choices))
        key = bare(re.sub(f"^({prefixes})", "", text))
        if key not in known:
            raise Invalid(node, f"unknown value {shorten(text)}; {suggest(text, choices)}")
        return known[key]

    return Kind(read, {"enum": [*choices, *(spellings or ())]})


def bare(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _reason(node: Node) -> str | None:
    if node.value is None:
        return None
    text = _text(node, "a reason")
    return {True: "no reason given", False: None}[_FLAGS[text.lower()]] if text.lower() in _FLAGS else text or None


def _names(node: Node) -> tuple[str, ...]:
    if isinstance(node.value, list):
        return tuple(_text(each, "a name") for each in node.value)
    return tuple(filter(None, map(str.strip, _text(node, "a list of names").split(","))))


def _one_shape(node: Node) -> Shape:
    if isinstance(node.value, list):
        sizes = node.value
    else:
        text = _text(node, "a shape such as [32, 1024]").strip("()[], ")
        sizes = [Node(size, node.line) for size in _SHAPE_SEPARATOR.split(text, MAX_RANK + 1)] if text else []
    if not 1 <= len(sizes) <= MAX_RANK:
        raise Invalid(node, f"a shape has 1 to {MAX_RANK} dimensions, found {len(sizes)}")
    try:
        return tuple(map(_DIMENSION.read, sizes))
    except Invalid as error:
        raise Invalid(
            Node(None, error.line), f"a dimension {error}".replace("dimension exp", "dimension: exp")
        ) from None


def _shapes(node: Node) -> tuple[Shape, ...]:
    if not isinstance(node.value, list) or not node.value:
        return (_one_shape(node),)
    # YAML cuts [(32, 1024), (7, 769)] at every comma.
    items: list[Node] = []
    for item in node.value:
        last = items[-1].value if items else None
        if (
            isinstance(last, str)
            and isinstance(item.value, str)
            and last[:1] == "("
            and last[-1] != ")"
            and len(last) < 999
        ):
            items[-1] = Node(f"{last},{item.value}", items[-1].line)
        else:
            items.append(item)
    whole = [not isinstance(item.value, str | None) or bool(_WHOLE_SHAPE.search(item.value or "")) for item in items]
    if not any(whole):
        return (_one_shape(node),)
    if not all(whole):
        raise Invalid(node, "this list mixes shapes and bare numbers; write each shape in brackets")
    return tuple(map(_one_shape, items))


def _values(node: Node) -> Array:
    def nested(each: Node) -> Any:
        return [nested(item) for item in each.value] if isinstance(each.value, list) else _float(each)

    try:
        return np.array(nested(node), np.float64, ndmin=1)
    except ValueError:
        raise Invalid(node, "the nested lists have unequal lengths") from None


def several(kind: Kind) -> Kind:
    """One value, or a list that gives a case for each. Reads as a tuple."""

    def read(node: Node) -> tuple[Any, ...]:
        if node.value == []:
            raise Invalid(node, "an empty list gives no cases")
        return tuple(map(kind.read, node.value if isinstance(node.value, list) else [node]))

    return Kind(read, {"anyOf": [kind.schema, {"type": "array", "items": kind.schema, "minItems": 1}]})


def or_nothing(kind: Kind) -> Kind:
    """Lets `null` undo an inherited value."""
    return Kind(
        lambda node: None if node.value is None else kind.read(node),
        {"anyOf": [kind.schema, {"type": "null"}]},
    )


_DIMENSION = integer(1)
_SHAPE_SCHEMA = {"type": ["array", "string"], "items": _DIMENSION.schema, "minItems": 1, "maxItems": MAX_RANK}
TEXT = Kind(_text, {"type": ["string", "number"]})
FLAG = Kind(_flag, {"type": "boolean"})
REASON = Kind(_reason, {"type": ["string", "boolean", "null"]})
NAMES = Kind(_names, {"type": ["array", "string"], "items": TEXT.schema})
DTYPE = choice(TENSOR_FORMATS, DTYPE_SPELLINGS, prefixes=r"(torch|np|numpy|jnp|tl|ml_dtypes)\.")
SHAPES = Kind(_shapes, {"anyOf": [_DIMENSION.schema, _SHAPE_SCHEMA, {"type": "array", "items": _SHAPE_SCHEMA}]})
VALUES = Kind(_values, {"type": ["array", "number"]})

"""YAML as a tree of text with line numbers.

The tree is built from the parser's events, so nothing in a file is ever constructed or run, limits apply
before memory is spent, and `1e-5`, `010` and `no` stay text until the key that holds them gives them a type.
"""

import codecs
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from opbench.errors import OpbenchError, shorten

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_CASES = 100_000
# Nodes that aliases may add to a file, beyond those written out.
MAX_ALIASED = 2_000_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {
    None,
    "!",
    *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq", "map")),
}
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})


class Place(NamedTuple):
    source: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


@dataclass(slots=True)
class Node:
    """Text, nothing, a list, or a mapping from each key to its line and value."""

    value: "str | list[Node] | dict[str, tuple[int, Node]] | None"
    line: int = 0

    def describe(self) -> str:
        if isinstance(self.value, str):
            return shorten(self.value)
        return "nothing" if self.value is None else "a list" if isinstance(self.value, list) else "a mapping"


class Problems:
    """Everything wrong with the input, each message once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}
        self.count = 0

    def add(self, place: Place, message: str) -> None:
        self._found[place, message] = None
        self.count += 1

    def raise_any(self) -> None:
        if self._found:
            ordered = sorted(self._found, key=lambda problem: problem[0])
            raise OpbenchError(*(f"{place}: {message}" for place, message in ordered))


class _Refused(Exception):
    def __init__(self, line: int, message: str) -> None:
        self.line, self.message = line, message


def read_documents(path: Path, problems: Problems) -> list[Node] | None:
    """The file's non-empty documents, or None if it cannot be parsed."""
    try:
        with open(path, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        problems.add(Place(str(path)), f"cannot read: {error.strerror}")
        return None
    if len(data) > MAX_BYTES:
        problems.add(Place(str(path)), "larger than the limit of 8 MiB; split it, or move values to a .npy file")
        return None
    return parse(_decode(data), str(path), problems)


def _decode(data: bytes) -> str:
    """Bytes that do not decode become U+FFFD: harmless in a comment, and reported anywhere else."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8"
    return data.decode(encoding, "replace").lstrip("\ufeff").rstrip("\x1a")


def parse(text: str, source: str, problems: Problems, numbered: bool = True) -> list[Node] | None:
    try:
        if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
            line = text.count("\n", 0, found.start()) + 1
            raise _Refused(line, f"the control character {found.group()!r} is not allowed in YAML")
        return [each for each in _Builder(text, source, problems, numbered).documents() if each.value is not None]
    except _Refused as refusal:
        line, message = refusal.line, refusal.message
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        context = error.context_mark
        start = f" that starts on line {context.line + 1}" if context else ""
        message = f"not valid YAML: {error.problem}" + (f", {error.context}{start}" if error.context else "")
        if "\t" in "".join(text.splitlines()[line - 1 : line]):
            message += "; indent with spaces, not tabs"
    except (yaml.YAMLError, ValueError) as error:
        line, message = 1, f"not valid YAML: {error}"
    problems.add(Place(source, line if numbered else 0), message)
    return None


class _Builder:
    def __init__(self, text: str, source: str, problems: Problems, numbered: bool) -> None:
        self._next = _Loader(text).get_event
        self._source, self._problems, self._numbered = source, problems, numbered
        # Each anchor's node, with its size and depth once every alias in it is expanded.
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._aliased = 0

    def documents(self) -> Iterator[Node]:
        count = 0
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.DocumentStartEvent):
                if (count := count + 1) > MAX_CASES:
                    raise _Refused(event.start_mark.line + 1, f"more than the limit of {MAX_CASES:,} cases")
                yield self._node(self._next(), 1, False)[0]

    def _node(self, event: Any, depth: int, in_values: bool) -> tuple[Node, int, int]:
        line = event.start_mark.line + 1 if self._numbered else 0
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event.anchor, line, depth)
        if event.tag not in _PLAIN_TAGS:
            raise _Refused(line, f"the tag {shorten(event.tag)} is not allowed: a case file is plain data")
        if kind is yaml.ScalarEvent:
            if "\ufffd" in event.value:
                raise _Refused(line, "this line is not valid UTF-8; save the file as UTF-8")
            built = Node(None if not event.style and event.value in _NULLS else event.value, line), 1, 0
        elif depth > MAX_DEPTH:
            raise _Refused(line, f"nested deeper than the limit of {MAX_DEPTH}")
        elif kind is yaml.SequenceStartEvent:
            built = self._list(line, depth, in_values)
        else:
            built = self._mapping(line, depth)
        if event.anchor is not None:
            self._anchors[event.anchor] = built
        return built

    def _alias(self, name: str, line: int, depth: int) -> tuple[Node, int, int]:
        if name not in self._anchors:
            raise _Refused(line, f"the alias {shorten('*' + name)} has no complete anchor before it")
        _, size, height = self._anchors[name]
        self._aliased += size
        if self._aliased > MAX_ALIASED:
            raise _Refused(line, f"aliases expand to more than the limit of {MAX_ALIASED:,} values")
        if depth + height - 1 > MAX_DEPTH:
            raise _Refused(line, f"nested deeper than the limit of {MAX_DEPTH}")
        return self._anchors[name]

    def _list(self, line: int, depth: int, in_values: bool) -> tuple[Node, int, int]:
        items: list[Node] = []
        size, height = 1, 0
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            item, item_size, item_height = self._node(event, depth + 1, in_values)
            items.append(item)
            size, height = size + item_size, item_height if item_height > height else height
            if len(items) > MAX_CASES and not in_values:
                raise _Refused(line, f"this list gives more than the limit of {MAX_CASES:,} cases")
        return Node(items, line), size, height + 1

    def _mapping(self, line: int, depth: int) -> tuple[Node, int, int]:
        entries: dict[str, tuple[int, Node]] = {}
        merged: dict[str, tuple[int, Node]] = {}
        size, height = 1, 0
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._node(event, depth + 1, False)[0]
            if not isinstance(key.value, str):
                raise _Refused(key.line, f"a key must be text, found {key.describe()}")
            value, value_size, value_height = self._node(self._next(), depth + 1, key.value == "values")
            size, height = size + value_size, value_height if value_height > height else height
            if key.value == "<<":
                for part in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(part.value, dict):
                        raise _Refused(key.line, f"<< merges mappings, found {part.describe()}")
                    merged.update({name: entry for name, entry in part.value.items() if name not in merged})
            elif key.value in entries:
                message = f"the key {shorten(key.value)} is repeated; it is also on line {entries[key.value][0]}"
                self._problems.add(Place(self._source, key.line), message)
            else:
                entries[key.value] = key.line, value
        return Node({**merged, **entries} if merged else entries, line), size, height + 1


def from_python(value: Any) -> Node:
    """The tree that the same data would give if it were written as YAML."""
    if isinstance(value, Mapping):
        return Node({str(key): (0, from_python(each)) for key, each in value.items()})
    if isinstance(value, type):
        return Node(value.__name__)
    if hasattr(value, "tolist"):
        return from_python(np.asarray(value, np.float64).tolist() if isinstance(value, np.ndarray) else value.tolist())
    if isinstance(value, list | tuple | range):
        return Node([from_python(each) for each in value])
    return Node(None if value is None else os.fspath(value) if isinstance(value, Path) else str(value))

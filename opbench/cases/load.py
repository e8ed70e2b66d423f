"""Finding case files and turning them into cases, with every problem reported at once."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opbench.cases import fields, nodes
from opbench.cases.case import Case, Origin
from opbench.cases.entries import Entry, find_operator, misfit, unknown_operator
from opbench.cases.expand import expand
from opbench.cases.layers import ATTRIBUTE, INVALID, Layer, merged, read_layer, read_override
from opbench.cases.nodes import MAX_CASES, Node, Place, Problems
from opbench.errors import shorten, suggest
from opbench.ops import builtin, builtin_names
from opbench.ops.spec import Operator

_SUFFIXES = (".yaml", ".yml")
# Past this many problems the input is not a case file, and reading on only costs time.
_MAX_PROBLEMS = 1000


def find_files(paths: Iterable[Path], problems: Problems) -> list[Path]:
    found: dict[str, Path] = {}
    for path in paths:
        if not os.path.isdir(path):
            files = [path]
        elif not (files := sorted(_walk(path, problems))):
            problems.add(Place(str(path)), "no .yaml or .yml file in this folder")
        for file in files:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _walk(folder: Path, problems: Problems) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        problems.add(Place(str(error.filename)), f"cannot read: {error.strerror}")

    seen = set()
    for root, folders, files in os.walk(folder, onerror=unreadable, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = [n for n in sorted(folders) if n[0] != "." and os.path.realpath(Path(root, n)) not in seen]
        yield from (Path(root, name) for name in files if name.lower().endswith(_SUFFIXES) and name[0] != ".")


class Loader:
    """Collects entries, then expands them. `--set` reaches only entries of the wanted operators and tags."""

    def __init__(
        self,
        user_ops: Mapping[str, Operator],
        overrides: Sequence[str] = (),
        wanted_ops: Sequence[str] = (),
        wanted_tags: Sequence[str] = (),
    ) -> None:
        self.problems = Problems()
        self._user_ops, self._wanted_ops, self._wanted_tags = user_ops, wanted_ops, wanted_tags
        self._overrides = [(text, read_override(text, self.problems)) for text in overrides]
        # For each --set that has fitted no entry so far, why not.
        self._unused: dict[str, str | None] = {}
        self._entries: list[Entry] = []
        self._count = 0

    def add_file(self, path: Path) -> None:
        documents = nodes.read_documents(path, self.problems)
        if documents == []:
            self.problems.add(Place(str(path), 1), "the file holds no case; the least is op, shape and dtype")
        for document in documents or ():
            self.add_document(document, str(path))

    def add_document(self, document: Node, source: str) -> None:
        defaults = read_layer(document, source, self.problems)
        listed = defaults.pop((ATTRIBUTE, "cases"), None)
        if not isinstance(document.value, dict):
            return
        if listed is None:
            self._add_entry(defaults, Origin(source, document.line))
        elif not isinstance(listed.value.value, list) or not listed.value.value:
            found = "an empty list" if listed.value.value == [] else listed.value.describe()
            self.problems.add(listed.place, f"cases: expected a list of cases, found {found}")
        else:
            for item in listed.value.value:
                if self._count > MAX_CASES or self.problems.count > _MAX_PROBLEMS + 20 * len(self._entries):
                    return
                layer = read_layer(item, source, self.problems)
                if isinstance(item.value, dict):
                    self._add_entry(merged(defaults, layer), Origin(source, item.line))

    def _operator(self, layer: Layer) -> Operator | None:
        setting = layer.get(("op",))
        return None if setting is None or setting.value is INVALID else find_operator(setting.value, self._user_ops)

    def _overridden(self, layer: Layer, origin: Origin) -> tuple[Layer, Origin]:
        op, tags = self._operator(layer), layer.get(("tags",))
        tagged = set(self._wanted_tags) & set(tags.value if tags and tags.value is not INVALID else ())
        if (op and self._wanted_ops and op.name not in self._wanted_ops) or (self._wanted_tags and not tagged):
            return layer, origin
        applied = []
        for text, override in self._overrides:
            op = self._operator(merged(layer, override))
            reason = next(filter(None, (misfit(op, *item) for item in override.items())), None) if op else None
            if reason is None:
                layer, self._unused[text] = merged(layer, override), None
                applied.append(text)
            else:
                self._unused.setdefault(text, reason)
        return layer, Origin(origin.source, origin.line, tuple(applied))

    def _add_entry(self, layer: Layer, origin: Origin) -> None:
        if self._overrides:
            layer, origin = self._overridden(layer, origin)
        place = Place(origin.source, origin.line)
        if missing := [key for key in ("op", "shape", "dtype") if (key,) not in layer]:
            self.problems.add(place, f"missing {', '.join(missing)}; every case needs op, shape and dtype")
        op = self._operator(layer)
        if op is None:
            self._check_without_operator(layer)
            return
        entry = Entry(op, layer, origin, self.problems)
        entry.resolve()
        if self._count <= MAX_CASES < self._count + entry.count:
            total = self._count + entry.count
            self.problems.add(place, f"this makes {total:,} cases, more than the limit of {MAX_CASES:,}")
        self._count += entry.count
        self._entries.append(entry)

    def _check_without_operator(self, layer: Layer) -> None:
        named = layer.get(("op",))
        if named and named.value is not INVALID:
            self.problems.add(named.place, unknown_operator(named.value, self._user_ops))
        candidates = [*map(builtin, builtin_names()), *self._user_ops.values()]
        attributes = {attribute.name for op in candidates for attribute in op.attributes}
        for path, setting in layer.items():
            if path[0] == ATTRIBUTE and path[1] not in {*attributes, *fields.ATTRIBUTE_SPELLINGS}:
                choices = suggest(path[1], [*fields.CASE.fields, "cases", *sorted(attributes)])
                self.problems.add(setting.place, f"unknown key {shorten(path[1])}; {choices}")

    def cases(self) -> list[Case]:
        """Every case. Check `problems` before using them."""
        for text, reason in self._unused.items():
            if reason is not None:
                self.problems.add(Place(f"--set {text}"), reason)
        # Folded, because ids name folders and some file systems ignore case.
        cases: dict[str, Case] = {}
        for entry in self._entries if self._count <= MAX_CASES else ():
            known_problems, collided = self.problems.count, False
            for case in expand(entry):
                first = cases.setdefault(case.id.casefold(), case)
                if first is not case and not collided and self.problems.count == known_problems:
                    other = Place(first.origin.source, first.origin.line)
                    remedy = "a list repeats a value" if first.origin is case.origin else "give one another name"
                    entry.report((), f"the id {case.id} is also that of the case at {other}; {remedy}")
                    collided = True
        return list(cases.values())


def cases_from(mapping: Mapping[str, Any], user_ops: Mapping[str, Operator], source: str = "case") -> list[Case]:
    """The cases of Python data in the case file's form."""
    loader = Loader(user_ops)
    loader.add_document(nodes.from_python(mapping), source)
    cases = loader.cases()
    loader.problems.raise_any()
    return cases

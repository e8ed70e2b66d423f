"""One backend's known failures: a YAML file that maps id globs to `xfail:` or `skip:` reasons."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from opbench.cases import nodes
from opbench.cases.case import Case
from opbench.cases.nodes import Node, Place, Problems
from opbench.errors import shorten, suggest

_KINDS = ("xfail", "skip")
_EXAMPLE = '"layernorm/*-bfloat16-*": {xfail: REASON}'


@dataclass(frozen=True)
class Known:
    pattern: str
    kind: str
    reason: str
    place: Place

    def matches(self, identifier: str) -> bool:
        return fnmatchcase(identifier, self.pattern)

    def applied(self, case: Case) -> Case:
        return replace(case, skip=self.reason) if self.kind == "skip" else replace(case, xfail=self.reason)


def read_known(path: Path) -> list[Known]:
    """The entries in the file's order. An empty file has none."""
    problems, entries = Problems(), []
    for document in nodes.read_documents(path, problems) or ():
        if not isinstance(document.value, dict):
            message = f"expected id globs, each like {_EXAMPLE}, found {document.describe()}"
            problems.add(Place(str(path), document.line), message)
            continue
        for pattern, (line, node) in document.value.items():
            if entry := _entry(pattern, node, Place(str(path), line), problems):
                entries.append(entry)
    problems.raise_any()
    return entries


def _entry(pattern: str, node: Node, place: Place, problems: Problems) -> Known | None:
    if pattern in _KINDS:
        problems.add(place, f"the id glob comes first, and {pattern} under it: {_EXAMPLE}")
        return None
    if not isinstance(node.value, dict) or len(node.value) != 1:
        found = f"{len(node.value)} keys" if isinstance(node.value, dict) else node.describe()
        problems.add(place, f"{shorten(pattern)}: expected either xfail: REASON or skip: REASON, found {found}")
        return None
    ((kind, (line, reason)),) = node.value.items()
    if kind not in _KINDS:
        problems.add(Place(place.source, line), f"unknown key {shorten(kind)}; {suggest(kind, _KINDS)}")
    elif not isinstance(reason.value, str) or not reason.value.strip():
        problems.add(Place(place.source, line), f"{kind}: expected a reason, found {reason.describe()}")
    else:
        return Known(pattern, kind, reason.value.strip(), place)
    return None

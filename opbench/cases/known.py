"""One backend's known failures: a YAML file that maps id globs to `xfail:` or `skip:` reasons."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from opbench.cases import nodes
from opbench.cases.case import Case
from opbench.cases.kinds import REASON
from opbench.cases.nodes import ErrorLog, Node, Place
from opbench.errors import shorten, suggest

_KINDS = ("xfail", "skip")
_EXAMPLE = '"layernorm/*-bfloat16-*": {xfail: REASON}'
_WILDCARD = re.compile(r"[*?]|\[.*\]", re.DOTALL)


@dataclass(frozen=True)
class Known:
    pattern: str
    kind: str
    # None where the entry says false.
    reason: str | None
    place: Place

    def applied(self, case: Case) -> Case:
        return replace(case, skip=self.reason) if self.kind == "skip" else replace(case, xfail=self.reason)


class KnownFile:
    """Each entry is filed under its rarest run of plain text, so that an id is tried only on globs that may fit."""

    def __init__(self, entries: Sequence[Known]) -> None:
        self._entries = entries
        runs = [_WILDCARD.split(entry.pattern) for entry in entries]
        counts = Counter(run for each in runs for run in each)
        self._filed: dict[str, list[int]] = {}
        for number, each in enumerate(runs):
            rarest = min(filter(None, each), key=lambda run: (counts[run], -len(run)), default="")
            self._filed.setdefault(rarest, []).append(number)
        self._lengths = set(map(len, self._filed))

    def matching(self, identifier: str) -> list[Known]:
        """In the file's order."""
        runs = {identifier[at : at + length] for length in self._lengths for at in range(len(identifier) - length + 1)}
        numbers = sorted(number for run in runs for number in self._filed.get(run, ()))
        return [self._entries[each] for each in numbers if fnmatchcase(identifier, self._entries[each].pattern)]

    def unused(self, ids: Iterable[str]) -> list[Known]:
        used = {entry for identifier in ids for entry in self.matching(identifier)}
        return [entry for entry in self._entries if entry not in used]


def read_known(path: Path) -> KnownFile:
    """An empty file has no entries."""
    problems, entries = ErrorLog(), []
    for document in nodes.read_documents(path, problems) or ():
        if not isinstance(document.value, dict):
            message = f"expected id globs, each like {_EXAMPLE}, found {document.describe()}"
            problems.add(Place(str(path), document.line), message)
            continue
        for pattern, (line, node) in document.value.items():
            if entry := _entry(pattern, node, Place(str(path), line), problems):
                entries.append(entry)
    problems.raise_any()
    return KnownFile(entries)


def _entry(pattern: str, node: Node, place: Place, problems: ErrorLog) -> Known | None:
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
        return Known(pattern, kind, REASON.read(reason), place)
    return None

"""Reading a JSON report back into result records. Keys that the records lack are ignored."""

import json
import math
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from opbench.cases.select import parse_shard
from opbench.errors import OpbenchError, shorten, suggest
from opbench.judge.results import CaseResult, OutputResult, Report, Status
from opbench.runner.limits import ShardReport

NEWEST_VERSION = 1
_NON_FINITE = ("inf", "-inf", "nan")
_KINDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false", list: "a list"}
Reader = Callable[[Any], Any]


class _Damaged(Exception):
    def __init__(self, message: str, where: str = "") -> None:
        self.message, self.where = message, where


def read_report(path: Path) -> Report:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise OpbenchError(f"{path}: cannot read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise OpbenchError(f"{path}:{error.lineno}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise OpbenchError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(data, dict) or type(data.get("version")) is not int or data["version"] < 1:
        raise OpbenchError(f"{path}: not an opbench report, as it has no format version; `run --json` writes one")
    if data["version"] > NEWEST_VERSION:
        writer = f", from opbench {shorten(data['opbench'])}," if isinstance(data.get("opbench"), str) else ""
        raise OpbenchError(
            f"{path}: report version {data['version']}{writer} is newer than version {NEWEST_VERSION}, "
            "which this opbench reads; upgrade opbench"
        )
    try:
        _require(data, ["cases", "complete"])
        report = _reader(ShardReport if data.get("shard") and "split" in data else Report)(data)
        _check_whole(report)
    except _Damaged as damage:
        where = f"{damage.where.lstrip('.')}: " if damage.where else ""
        raise OpbenchError(f"{path}: {where}{damage.message}") from None
    return report


def _expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        found = "a list" if isinstance(value, list) else "an object" if isinstance(value, dict) else json.dumps(value)
        raise _Damaged(f"expected {_KINDS.get(kind, 'an object')}, found {found[:60]}")
    return value


def _require(data: dict[str, Any], keys: list[str]) -> None:
    if missing := [key for key in keys if key not in data]:
        raise _Damaged(f"missing {', '.join(missing)}")


def _within(key: str | int, read: Reader, value: Any) -> Any:
    try:
        return read(value)
    except _Damaged as damage:
        damage.where = (f"[{key}]" if isinstance(key, int) else f".{key}") + damage.where
        raise


def _number(value: Any) -> float:
    return float(str(value)) if type(value) is int or value in _NON_FINITE else _expect(value, float)


@cache
def _reader(hint: Any) -> Reader:
    """A function that checks a JSON value against a type annotation and builds it."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any or origin is Literal:
        return lambda value: value
    if hint is float:
        return _number
    if is_dataclass(hint):
        return _record_reader(hint)
    if origin in (UnionType, Union):
        return lambda value: _first_that_fits(arguments, value)
    if origin is tuple and arguments[-1] is not Ellipsis:
        return lambda value: _fixed_tuple(arguments, value)
    if len(arguments) == 2 and origin is not tuple:
        read = _reader(arguments[1])
        return lambda value: {key: _within(key, read, each) for key, each in _expect(value, dict).items()}
    if arguments:
        read, build = _reader(arguments[0]), list if origin is list else tuple
        return lambda value: build(_within(index, read, each) for index, each in enumerate(_expect(value, list)))
    return lambda value: _expect(value, hint)


def _first_that_fits(hints: tuple[Any, ...], value: Any) -> Any:
    if value is None and NoneType in hints:
        return None
    *others, last = (hint for hint in hints if hint is not NoneType)
    for hint in others:
        try:
            return _reader(hint)(value)
        except _Damaged:
            continue
    return _reader(last)(value)


def _fixed_tuple(hints: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    if len(_expect(value, list)) != len(hints):
        raise _Damaged(f"expected {len(hints)} items, found {len(value)}")
    return tuple(_within(index, _reader(hint), value[index]) for index, hint in enumerate(hints))


def _record_reader(record: Any) -> Reader:
    hints = get_type_hints(record)
    readers = {each.name: _reader(hints[each.name]) for each in fields(record) if each.init}
    required = [each.name for each in fields(record) if each.default is MISSING and each.default_factory is MISSING]

    def read(value: Any) -> Any:
        _require(_expect(value, dict), required)
        built = record(**{key: _within(key, readers[key], each) for key, each in value.items() if key in readers})
        if isinstance(built, OutputResult):
            _check_output(built)
        if isinstance(built, CaseResult) and built.status not in list(Status):
            raise _Damaged(f"unknown status {shorten(built.status)}; {suggest(built.status, Status)}", ".status")
        return built

    return read


def _check_output(output: OutputResult) -> None:
    tolerance = output.tolerance
    name = _within("tolerance.name", _reader(str), tolerance.get("name"))
    for key in ("rtol", "atol", "mismatch_ratio"):
        is_stated = key in tolerance or (name == "fixed" and key != "mismatch_ratio")
        if is_stated and not math.isfinite(_within(f"tolerance.{key}", _number, tolerance.get(key))):
            raise _Damaged("expected a finite number", f".tolerance.{key}")
    if any(each < 0 for each in (output.used, *(element.used for element in output.worst))):
        raise _Damaged("a share of the tolerance is negative")


def _check_whole(report: Report) -> None:
    if report.shard is not None:
        try:
            parse_shard(report.shard)
        except OpbenchError:
            raise _Damaged(f"expected I/N or null, found {shorten(report.shard)}", "shard") from None
    if isinstance(report, ShardReport) and len(report.split.positions) != len(report.cases):
        raise _Damaged(f"{len(report.split.positions)} positions for {len(report.cases)} cases", "split.positions")

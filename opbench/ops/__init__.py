"""Operators: one folder each, found by scanning. Modules that start with an underscore serve a family."""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from opbench.formula.operator import Operator


@cache
def builtin_names() -> tuple[str, ...]:
    return tuple(sorted(path.parent.name for path in Path(__file__).parent.glob("*/formula.py")))


def builtin(name: str) -> Operator:
    return import_module(f"{__name__}.{name}.formula").OPERATOR


def part(op: Operator, name: str) -> ModuleType | None:
    """An operator's `kernel`, `faults` or `torch` module. A user's operator has none."""
    return import_module(f"{__name__}.{op.name}.{name}") if op.is_builtin else None

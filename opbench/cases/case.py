"""One fully resolved case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opbench.arrays.formats import Array, Format, Shape
from opbench.formula.operator import Operator, Slot
from opbench.formula.precision import Precision
from opbench.judge.rules import Tolerance
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.chips import Settings
from opbench.sim.tiling import Machine


@dataclass(frozen=True, slots=True, eq=False)
class Input:
    """At most one source is set. With none, the operator derives the tensor from x."""

    dist: str = ""
    parameters: Mapping[str, float] = field(default_factory=dict)
    values: Array | None = None
    file: Path | None = None
    layout: str = "contiguous"

    @property
    def is_derived(self) -> bool:
        return not self.dist and self.values is None and self.file is None


@dataclass(frozen=True, slots=True)
class Sim:
    settings: Settings
    precision: Precision
    fault: str | None = None
    xfail: str | None = None
    # The settings that differ from their defaults, as a case file spells them.
    stated: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a case was written, and the `--set` texts that reached it."""

    source: str
    line: int = 0
    overrides: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Case:
    id: str
    name: str
    op: Operator
    shape: Shape
    dtype: Format
    attributes: Mapping[str, Any]
    sizes: Mapping[str, int]
    seed: int
    # Every input and output, with the outputs that are turned off.
    slots: Mapping[str, Slot]
    inputs: Mapping[str, Input]
    # The outputs that are judged, in order, and those of them that a kernel must return.
    tolerances: Mapping[str, Tolerance]
    required: frozenset[str]
    precision: Precision
    stated_precision: Mapping[str, str]
    sim: Sim
    may_overwrite: tuple[str, ...]
    tags: tuple[str, ...]
    skip: str | None
    xfail: str | None
    origin: Origin

    @property
    def machine(self) -> Machine:
        """The simulated machine as this case sets it up."""
        return Machine(Arithmetic(self.sim.precision, self.dtype), self.sim.settings)

    @property
    def bytes(self) -> int:
        return sum(slot.bytes for slot in self.slots.values())


def value_text(value: Any) -> str:
    """A setting's value as it appears in an id."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        digits, _, exponent = repr(value + 0.0).partition("e")
        return digits.removesuffix(".0") + (f"e{int(exponent)}" if exponent else "")
    return str(value)

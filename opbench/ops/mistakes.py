"""The form in which an operator's `faults` module describes wrong versions of its formula.

That module has `FAULTS`, the names that apply to the operator besides those that fit every one, and
`mistakes(problem)`, which yields formulas for those of them that opbench.faults cannot plant in the machine.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opbench.formats import BFLOAT16, FLOAT16, Format
from opbench.ops.spec import Problem


@dataclass(frozen=True)
class Mistake:
    """One way to make the fault `name`. The first of each name is the one that gets planted."""

    name: str
    # What the kernel computes instead, to follow "matches".
    description: str
    # Called as the operator's formula is, on blocks.
    formula: Callable[..., Any]


def narrow_formats(problem: Problem) -> tuple[Format, ...]:
    """The 16-bit formats that a kernel for this case might misuse."""
    return (problem.dtype,) if problem.dtype.itemsize == 2 else (FLOAT16, BFLOAT16)


def tile_sizes() -> list[int]:
    """Tile lengths that kernels use, the planted one first."""
    return [64, *sorted({base << shift for base in (2, 3) for shift in range(1, 13)} - {64})]


def swapping(formula: Callable[..., Any], first: int, second: int, names: str) -> Mistake:
    def swapped(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        outputs = list(formula(*inputs, **attributes))
        outputs[first], outputs[second] = outputs[second], outputs[first]
        return tuple(outputs)

    return Mistake("outputs-swapped", f"{names} exchanged", swapped)

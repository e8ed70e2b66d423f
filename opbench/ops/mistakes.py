"""The form in which an operator's `faults` module describes wrong versions of its formula.

That module has `FAULTS`, the names that apply to the operator besides those that fit every one, and
`mistakes(problem)`, which yields formulas for those of them that opbench.sim.faults cannot plant in the machine.
For diagnosis it may also have `CANCELLATIONS`, and `PREFIX_SUFFICES = True` if the start of a row fixes the
start of its outputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opbench.arrays.formats import BFLOAT16, FLOAT16, Array, Format
from opbench.formula.operator import Problem


@dataclass(frozen=True)
class Mistake:
    """One way to make the fault `name`. The first of each name is the one that gets planted."""

    name: str
    # What the kernel computes instead, to follow "matches".
    description: str
    # Called as the operator's formula is, on blocks.
    formula: Callable[..., Any]


@dataclass(frozen=True)
class Cancellation:
    """A fault that takes one of the formula's row sums as the difference of two much larger float32 numbers.

    No formula reproduces it, since its error depends on the order of the adds.
    """

    name: str
    # Which of the formula's sums, counting from 0, and what the user calls it.
    position: int
    subject: str
    # From the formula's inputs to each row's rounding step of that sum, for each usual form; and the step's name.
    spacings: Callable[..., list[Array]]
    steps: str


def narrow_formats(problem: Problem) -> tuple[Format, ...]:
    """The 16-bit formats that a kernel for this case might misuse."""
    return (problem.dtype,) if problem.dtype.itemsize == 2 else (FLOAT16, BFLOAT16)


def tile_sizes() -> list[int]:
    """Tile lengths that kernels use, the planted one first."""
    binary = {base << shift for base in (2, 3) for shift in range(1, 13)}
    others = {10, 20, 40, 50, 56, 72, 80, 100, 112, 144, 160, 200, 224, 250, 320, 448, 500, 640, 1000, 1280, 2000}
    return [64, *sorted(binary - {64}), *sorted(others)]


def padded_lengths(length: int) -> list[int]:
    """What a row may be padded to: the planted length first, though it may be no longer, then the others."""
    planted, *others = dict.fromkeys(-(-length // tile) * tile for tile in [*tile_sizes(), 1 << length.bit_length()])
    # Only a fixed block, which is a power of two, is far longer than its row.
    longest = {True: max(4 * length, 4096), False: max(2 * length, 512)}
    return [planted, *(each for each in others if length < each <= longest[each.bit_count() == 1])]


def swapping(formula: Callable[..., Any], first: int, second: int, names: str) -> Mistake:
    def swapped(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        outputs = list(formula(*inputs, **attributes))
        outputs[first], outputs[second] = outputs[second], outputs[first]
        return tuple(outputs)

    return Mistake("outputs-swapped", f"{names} exchanged", swapped)

"""Planting a fault in a simulated run: by wrapping the machine, or by running a wrong formula."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from opbench import ops
from opbench.arrays import blocks
from opbench.arrays.formats import Array, Format, round_to
from opbench.errors import Declined
from opbench.formula import reference
from opbench.formula.operator import Operator, Problem
from opbench.ops.mistakes import Mistake, narrow_formats
from opbench.sim.arithmetic import Arithmetic
from opbench.sim.simulator import Simulation, check_supported, simulate
from opbench.sim.tiling import Machine

FAULTS = {
    "narrow-accumulator": "a running sum is kept in 16 bits",
    "narrow-carry": "the carry between tiles is rounded to 16 bits",
    "narrow-squares": "squares are held in 16 bits",
    "one-pass-variance": "the variance is E[x^2] - E[x]^2",
    "unbiased-variance": "the variance is divided by N - 1",
    "padding-counted": "padding enters a row's statistics",
    "tail-dropped": "the last partial tile is skipped",
    "eps-dropped": "epsilon is missing or underflows",
    "eps-outside-root": "epsilon is added after the square root",
    "exp-overflow": "an exponential overflows for want of a guard",
    "carry-lost": "a scan loses its carry at tile edges",
    "exclusive-scan": "a scan is shifted by one element",
    "wrong-gelu": "erf is used for tanh, or the reverse",
    "halves-swapped": "the gate and the value are exchanged",
    "outputs-swapped": "two outputs are exchanged",
    "term-missing": "a term of the gradient is left out",
    "truncating-cast": "the final cast rounds toward zero",
    "zeros": "nothing is written",
}
# The tile of the planted faults. Powers of two hide a dropped tail, as they do in real kernels.
_TILE_ROWS, _TILE_COLUMNS = 4, 32
_CARRY_ROWS = 16


def mistakes(problem: Problem) -> Iterator[Mistake]:
    module = ops.part(problem.op, "faults")
    return iter(()) if module is None else module.mistakes(problem)


def applicable(op: Operator) -> list[str]:
    """The faults that can be planted in this operator."""
    module = ops.part(op, "faults")
    names = {"tail-dropped", "truncating-cast", "zeros", *(module.FAULTS if module else ())}
    return [name for name in FAULTS if name in names]


def simulate_fault(name: str, problem: Problem, machine: Machine) -> Simulation:
    if name not in applicable(problem.op):
        raise Declined(f"the fault {name} does not apply to {problem.op.name}")
    check_supported(problem, machine)
    mistake = next((each for each in mistakes(problem) if each.name == name), None)
    if mistake is not None:
        outputs = reference.untiled(problem, machine.arithmetic, mistake.formula)
        return Simulation(outputs, f"untiled, with the fault {name}: {mistake.description}")
    simulation = _WRAPPERS[name](problem, machine)
    return replace(simulation, plan=f"{simulation.plan}, with the fault {name}")


def _with_precision(machine: Machine, **changes: Format | str) -> Machine:
    precision = replace(machine.arithmetic.precision, **changes)  # type: ignore[arg-type]
    return replace(machine, arithmetic=replace(machine.arithmetic, precision=precision))


@dataclass(frozen=True)
class _NarrowCarry(Arithmetic):
    carry_format: Format

    def sum_rows(self, terms: Array, carry: Array) -> Array:
        for rows in blocks.spans(len(terms), _CARRY_ROWS):
            carry = super().sum_rows(terms[rows], round_to(carry, self.carry_format))
        return carry


def _narrow_carry(problem: Problem, machine: Machine) -> Simulation:
    sound = machine.arithmetic
    narrow = _NarrowCarry(sound.precision, sound.dtype, narrow_formats(problem)[0])
    return simulate(problem, replace(machine, arithmetic=narrow))


def _without_tails(tensor: Array, has_columns: bool = True) -> Array:
    matrix = np.atleast_1d(tensor).copy()
    matrix = matrix.reshape(-1, matrix.shape[-1])
    rows, columns = matrix.shape
    if rows > _TILE_ROWS:
        matrix[rows - rows % _TILE_ROWS :] = 0
    if has_columns and columns > _TILE_COLUMNS:
        matrix[:, columns - columns % _TILE_COLUMNS :] = 0
    return matrix.reshape(tensor.shape)


def _tail_dropped(problem: Problem, machine: Machine) -> Simulation:
    # A user's formula may reduce any axis, so the tails of its input go too.
    is_users = not problem.op.is_builtin
    if is_users or any(tensor.summed for tensor in problem.op.outputs):
        first = problem.op.inputs[0].name
        skipped = _without_tails(problem.inputs[first], has_columns=is_users)
        problem = replace(problem, inputs={**problem.inputs, first: skipped})
    sound = simulate(problem, machine)
    return replace(sound, outputs={name: _without_tails(tensor) for name, tensor in sound.outputs.items()})


def _zeros(problem: Problem, machine: Machine) -> Simulation:
    sound = simulate(problem, machine)
    return replace(sound, outputs={name: np.zeros_like(tensor) for name, tensor in sound.outputs.items()})


_WRAPPERS: dict[str, Callable[[Problem, Machine], Simulation]] = {
    "narrow-accumulator": lambda problem, machine: simulate(
        problem, _with_precision(machine, accumulate=narrow_formats(problem)[0])
    ),
    "truncating-cast": lambda problem, machine: simulate(problem, _with_precision(machine, rounding="truncate")),
    "narrow-carry": _narrow_carry,
    "tail-dropped": _tail_dropped,
    "zeros": _zeros,
}

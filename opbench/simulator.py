"""Running an operator's kernel on the simulated machine."""

from dataclasses import dataclass

import numpy as np

from opbench import blocks, ops, reference
from opbench.errors import Declined
from opbench.formats import BFLOAT16, Array, poisoned
from opbench.machine.tiling import Machine
from opbench.ops.spec import Problem, Slot


@dataclass(frozen=True)
class Simulation:
    outputs: dict[str, Array]
    plan: str


def check_supported(problem: Problem, machine: Machine) -> None:
    chip, precision = machine.settings.chip, machine.arithmetic.precision
    if problem.op.is_builtin and chip not in problem.op.chips:
        offered = ", ".join(each.name for each in problem.op.chips)
        raise Declined(f"{problem.op.name} is not simulated on {chip.name}, only on {offered}")
    formats = {slot.format for slot in problem.slots.values()} | {precision.compute, precision.accumulate}
    if BFLOAT16 in formats and not chip.has_bfloat16:
        raise Declined(f"{chip.name} has no bfloat16")


def _unwritten(slot: Slot) -> Array:
    """NaN throughout. Fresh pages are slow to touch, so threads share them."""
    tensor, nan = np.empty(slot.shape, slot.format.storage), poisoned((), slot.format)
    flat = tensor.reshape(-1)
    blocks.for_each(lambda span: flat[span].fill(nan), blocks.spans(flat.size, 16 * blocks.BLOCK_ELEMENTS))
    return tensor


def simulate(problem: Problem, machine: Machine) -> Simulation:
    """Every output of the operator. The problem's inputs are left as they are."""
    check_supported(problem, machine)
    op = problem.op
    kernel = ops.part(op, "kernel")
    if kernel is None:
        plan = f"untiled: the formula evaluated in {machine.arithmetic.precision.compute.name}"
        return Simulation(reference.untiled(problem, machine.arithmetic), plan)
    reused = op.reused_inputs if machine.settings.reuse_source else ()
    inputs = {name: tensor.copy() if name in reused else tensor for name, tensor in problem.inputs.items()}
    outputs = {tensor.name: _unwritten(problem.slots[tensor.name]) for tensor in op.outputs}
    return Simulation(outputs, str(kernel.run(machine, inputs, outputs, **problem.attributes)))

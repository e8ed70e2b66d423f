"""Which input values go with an element of an output."""

import numpy as np

from opbench.arrays.formats import Array, Shape
from opbench.formula.operator import Problem


def view_shape(problem: Problem, name: str) -> Shape:
    return problem.partition.view_shape(name) or (1,)


def view_index(problem: Problem, name: str, index: tuple[int, ...]) -> tuple[int, ...]:
    """An element's index in the partition's view of its tensor."""
    partition = problem.partition
    place = int(np.ravel_multi_index(index, partition.shapes[name])) if index else 0
    if partition.swapped and name in partition.views:
        outer, inner, length = partition.views[name]
        first, step, strip = np.unravel_index(place, (outer, length, inner))
        return int(first), int(strip), int(step)
    return tuple(map(int, np.unravel_index(place, view_shape(problem, name))))


def aligned_inputs(problem: Problem, name: str) -> dict[str, Array]:
    """Stored inputs that hold one value for each element of an output, broadcast to its view. None is copied."""
    partition, shape = problem.partition, view_shape(problem, name)
    output = next(tensor for tensor in problem.op.outputs if tensor.name == name)
    axes = output.pattern.split()
    aligned: dict[str, Array] = {}
    for tensor in () if output.tail_of else problem.op.inputs:
        view, own = np.atleast_1d(partition.view(tensor.name, problem.inputs[tensor.name])), tensor.pattern.split()
        if partition.inner_axis == 2 and tensor.name in partition.views:
            # Elementwise in the first and last axes, with a tensor's halves between them.
            halves = [""] if view.shape[1] == 1 else [" (first half)", " (second half)"]
            aligned |= {tensor.name + half: view[:, at : at + 1] for at, half in enumerate(halves)}
        elif len(own) <= len(axes) and all(a in (b, "1") for a, b in zip(own[::-1], axes[::-1], strict=False)):
            aligned[tensor.name] = view
    return {label: np.broadcast_to(view, shape) for label, view in aligned.items() if _broadcasts(view.shape, shape)}


def _broadcasts(small: Shape, large: Shape) -> bool:
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))


def reduced_inputs(problem: Problem, name: str, index: tuple[int, ...]) -> dict[str, Array]:
    """The stored rows or columns of inputs that one element of a reduced output draws on."""
    output = next(tensor for tensor in problem.op.outputs if tensor.name == name)
    whole = {tensor.name: problem.inputs[tensor.name] for tensor in problem.op.inputs if "..." in tensor.pattern}
    if output.summed:
        columns = problem.slots[name].shape
        return {f"column of {key}": each[..., index[0]] for key, each in whole.items() if each.shape[-1:] == columns}
    if output.pattern == "...":
        return {f"row of {key}": each[index] for key, each in whole.items() if each.ndim > len(index)}
    return {}

"""Following which elements every sound kernel computes exactly, so that a comparison of them is not in doubt.

Without this, `x + r > 0` and `x + r >= 0` would both pass where the sum is exactly zero. Bounds are not
tightened by it, because a kernel may rearrange the arithmetic that follows.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from opbench.arrays.formats import Array, Format, round_to

_CORRECTLY_ROUNDED = {"add", "subtract", "multiply", "square", "negative", "absolute", "maximum", "minimum"}
_KEEP_ZERO = {"divide", "sqrt", "power", "tanh"}
_REDUCTIONS = {"sum", "mean"}
FOLLOWED = _CORRECTLY_ROUNDED | _KEEP_ZERO | _REDUCTIONS


def exact_elements(
    name: str, masks: Sequence[Any], first: Array, result: Array, fmt: Format, arguments: Mapping[str, Any]
) -> Any:
    """The mask of a call's result, from its operands' masks and the value of the first operand."""
    if any(mask is False for mask in masks):
        return False
    operands = reduce(np.logical_and, masks)
    if name in _REDUCTIONS:
        return np.all(operands & (first == 0), **arguments)
    if name in _KEEP_ZERO:
        return operands & (first == 0)
    size = np.abs(result, dtype=np.float64)
    return operands & (round_to(size, fmt) == size) & ((size == 0) | (size >= fmt.smallest_normal))

"""The record that describes one test kernel."""

from collections.abc import Callable
from dataclasses import dataclass

ALL_DTYPES = ("float16", "bfloat16", "float32")
HALF_DTYPES = ("float16", "bfloat16")

# The longest axis for kernels that take one Python step per element.
LOOP_LIMIT = 32_768


@dataclass(frozen=True)
class Kernel:
    """One implementation of `op`. Names are unique within an operator.

    `dtypes` are the storage dtypes in which `fault` can change the result; it may still take the right shape,
    values or attributes to do so. Beyond `max_axis` elements in a row the kernel works, but slowly.
    """

    op: str
    name: str
    function: Callable[..., dict]
    fault: str | None = None
    dtypes: tuple[str, ...] = ALL_DTYPES
    max_axis: int | None = None

"""The record that describes one test kernel, and two ways to list the variants of a kernel factory."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .arithmetic import quietly

ALL = ("float16", "bfloat16", "float32")
HALVES = ("float16", "bfloat16")
FINE = ("float16", "float32")
SINGLE = ("float32",)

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
    dtypes: tuple[str, ...] = ALL
    max_axis: int | None = None

    def fits(self, case):
        is_short = max(case.shape, default=0) <= (self.max_axis or math.inf)
        # A mistake has nothing to spoil in an empty tensor.
        has_work = self.fault is None or all(case.shape)
        return self.op == case.op.name and case.dtype.name in self.dtypes and is_short and has_work


def sound(make, name, dtypes=ALL, **form):
    """A correct kernel from the factory `make`, which is named after its operator."""
    return Kernel(make.__name__, name, quietly(make(**form)), None, dtypes)


def broken(make, bug, fault=None, dtypes=ALL, **form):
    """A kernel with the switch `bug` thrown. `fault` is the mistake's public name, if it has one."""
    return Kernel(make.__name__, bug, quietly(make(bug=bug, **form)), fault or bug, dtypes)

"""Calling a Python kernel on one case, and checking the form of what it returns."""

import inspect
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opbench.arrays.files import convert, same_elements, shape_text
from opbench.arrays.formats import Array, Format, format_of, widen
from opbench.backends.arrays import NumpyArrays, backing, fill_with_nan, laid_out, to_stored
from opbench.backends.base import DECLINING_STATUS, Execution
from opbench.backends.stale import nan_in_new_memory
from opbench.cases.case import Case, value_text
from opbench.errors import CaseError, Declined, suggest
from opbench.formula.operator import Problem, Slot

Kernel = Callable[..., Any]
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_TRACEBACK_FRAMES = 8


class OutputNotOffered(CaseError):
    """A required output is absent, or narrower than declared."""


@dataclass(frozen=True)
class Output:
    slot: Slot
    required: bool
    often_wider: bool


@dataclass(frozen=True)
class Call:
    """All that a kernel's process needs to know of a case, as plain data."""

    op: str
    torch_kernel: str
    inputs: dict[str, Array]
    layouts: dict[str, str]
    attributes: dict[str, Any]
    defaults: dict[str, Any]
    # Every output in order, with None for one that the case turns off.
    outputs: dict[str, Output | None]
    saturates: bool

    @staticmethod
    def of(case: Case, problem: Problem) -> "Call":
        outputs = {t.name: Output(case.slots[t.name], t.name in case.required, t.often_wider) for t in case.op.outputs}
        return Call(
            case.op.name,
            case.op.torch_kernel,
            dict(problem.inputs),
            {name: source.layout for name, source in case.inputs.items()},
            dict(case.attributes),
            {attribute.name: attribute.default for attribute in case.op.attributes},
            {name: output if name in case.tolerances else None for name, output in outputs.items()},
            case.precision.saturates,
        )


class Caller:
    def __init__(self, arrays: NumpyArrays) -> None:
        self._arrays = arrays
        self._last_outputs: list[Any] = []

    def run(self, kernel: Kernel, call: Call) -> Execution:
        try:
            return self._run(kernel, call)
        except (CaseError, Declined):
            raise
        except NotImplementedError as reason:
            raise Declined(str(reason).strip().partition("\n")[0] or "the kernel declined this case") from None
        except SystemExit as error:
            if error.code == DECLINING_STATUS:
                raise Declined(f"the kernel declined with exit status {error.code}") from None
            raise CaseError(f"the kernel called sys.exit({error.code!r})") from None
        except Exception as error:
            raise CaseError(f"the kernel raised {describe(error)}") from error

    def _run(self, kernel: Kernel, call: Call) -> Execution:
        # A kernel that keeps its output buffer must fill it again.
        while self._last_outputs:
            fill_with_nan(self._last_outputs.pop())
        positional, keywords = _parameters(kernel, call)
        taken = {*positional, *keywords}
        before = {name: backing(tensor, call.layouts[name]) for name, tensor in call.inputs.items() if name in taken}
        memory = {name: self._arrays.place(tensor) for name, tensor in before.items()}
        views = {name: laid_out(memory[name], call.layouts[name], call.inputs[name].shape) for name in memory}
        given = views | call.attributes
        with nan_in_new_memory(self._arrays, [output.slot for output in call.outputs.values() if output]):
            returned = kernel(*(given[name] for name in positional), **{name: given[name] for name in keywords})
            self._arrays.synchronize()

        outputs, warnings = {}, _unseen_attributes(call, taken)
        for name, value in _by_name(returned, list(call.outputs)).items():
            if (output := call.outputs[name]) is None or (value is None and not output.required):
                continue
            if value is None:
                raise OutputNotOffered(f"the kernel did not return {name}, which this case requires")
            stored = to_stored(name, value)
            self._last_outputs.append(value)
            outputs[name] = as_declared(name, stored, output.slot, call.saturates)
            if (found := format_of(stored)) != output.slot.format and not output.often_wider:
                declared = output.slot.format.name
                warnings.append(f"{name} is {found.name}, wider than the declared {declared}; it is judged as that")
        if not outputs:
            raise OutputNotOffered("the kernel returned none of the outputs that this case checks")
        changed = tuple(name for name in memory if not same_bits(before[name], to_stored(name, memory[name])))
        return Execution(outputs, warnings=tuple(warnings), changed_inputs=changed)


def same_bits(first: Array, second: Array) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


def describe(error: BaseException) -> str:
    """The error, then its traceback without opbench's own frames."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((_PACKAGE, "<frozen"))]
    lines = traceback.format_list(theirs[-_TRACEBACK_FRAMES:])
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}\n" + "".join(traceback.format_exception_only(error)[:-1]).rstrip()
    return "".join([*traceback.format_exception_only(error), *lines]).rstrip()


def _parameters(kernel: Kernel, call: Call) -> tuple[list[str], list[str]]:
    """The names that the kernel takes by position, and by keyword."""
    valid = [*call.inputs, *call.attributes]
    try:
        # A torch module's own signature is (*args, **kwargs).
        parameters = inspect.signature(getattr(kernel, "forward", kernel)).parameters.values()
    except (TypeError, ValueError):
        raise CaseError(f"the kernel has no signature; wrap it in a function of {', '.join(valid)}") from None
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if unknown := [each.name for each in named if each.name not in valid and each.default is each.empty]:
        raise CaseError(
            f"the kernel needs {', '.join(unknown)}, which {call.op} does not have; "
            f"the valid parameters are {', '.join(valid)}"
        )
    positional = [each.name for each in named if each.kind is each.POSITIONAL_ONLY and each.name in valid]
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    wanted = valid if takes_all else [each.name for each in named if each.name in valid]
    return positional, [name for name in wanted if name not in positional]


def _unseen_attributes(call: Call, taken: set[str]) -> list[str]:
    return [
        f"the kernel has no parameter named {name}, so it was not told that {name} is {value_text(value)}"
        for name, value in call.attributes.items()
        if name not in taken and value != call.defaults[name]
    ]


def _by_name(returned: Any, names: list[str]) -> dict[str, Any]:
    if returned is None:
        raise CaseError(f"the kernel returned None; it must return its outputs ({', '.join(names)})")
    if isinstance(returned, Mapping):
        for key in returned:
            if key not in names:
                raise CaseError(f"the kernel returned {key!r}, which is not an output; {suggest(str(key), names)}")
        return {name: returned.get(name) for name in names}
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) > len(names):
        raise CaseError(f"the kernel returned {len(values)} values, but the outputs are {', '.join(names)}")
    return dict.fromkeys(names) | dict(zip(names, values, strict=False))


def as_declared(name: str, stored: Array, slot: Slot, saturates: bool) -> Array:
    """A copy in the declared shape and dtype."""
    if not same_elements(stored.shape, slot.shape):
        raise CaseError(f"{name} has shape {shape_text(stored.shape)}, where {shape_text(slot.shape)} is expected")
    found = format_of(stored)
    if not found.holds(slot.format):
        raise OutputNotOffered(f"{name} has dtype {found.name}, which is narrower than the declared {slot.format.name}")
    flat = np.array(stored, order="C").reshape(-1)
    if saturates and found != slot.format:
        flat = _saturated(flat, slot.format)
    return convert(flat, slot.format).reshape(slot.shape)


def _saturated(stored: Array, fmt: Format) -> Array:
    """Only what the narrowing itself would overflow. The kernel's own Inf and NaN stay to be judged."""
    values = widen(stored, np.float64)
    return np.where(np.isfinite(values), values.clip(-fmt.largest, fmt.largest), values)

"""Turning each ATen call into nodes as it happens, with a rounding point wherever its result is narrow."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from opbench.arrays.formats import FLOAT32, Format, exact, round_to
from opbench.arrays.torch import from_torch, torch_format
from opbench.formula import nodes, torch_calls  # noqa: F401
from opbench.formula.graph import Kind, Node, Place, Type
from opbench.formula.nodes import Untraceable
from opbench.formula.numpy_calls.elementwise import cast
from opbench.formula.torch_calls.table import RULES, Operand, Rule
from opbench.formula.traced import Traced, node_of

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
LIBRARIES = tuple(os.path.join(each, "") for each in (torch.__path__[0], np.__path__[0], _PACKAGE))
_ABOUT_THE_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
FUNCTIONALISE = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
VALUES_NEEDED = "a tensor's values in Python ({}), as control flow or a size; torch.where or a mask can replace that"


class Unsupported(Untraceable):
    def __init__(self, what: str, place: Place, is_random: bool = False) -> None:
        super().__init__(what)
        self.place, self.is_random = place, is_random


def users_line() -> Place:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


@cache
def _rule(op: Any) -> Rule | None:
    name, _, overload = op.name().removeprefix("aten::").partition(".")
    return RULES.get(f"{name}.{overload or 'default'}") or RULES.get(name)


def _tensors(tree: Any) -> list[Any]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def constant_of(tensor: Any) -> Node:
    with torch._C._DisableTorchDispatch(), torch._C._ExcludeDispatchKeyGuard(FUNCTIONALISE):
        return nodes.constant(exact(from_torch(tensor)))


def _wrapped_around(node: Node, fmt: Format) -> Node:
    value = Traced(node)
    is_outside = (value < fmt.lowest) | (value > fmt.largest)
    return node_of(np.where(is_outside, (value - fmt.lowest) % (1 << fmt.bits) + fmt.lowest, value))


class Lowering(TorchDispatchMode):
    """Sits below autograd and functionalisation, so it sees gradients too, and nothing in place."""

    def __init__(self, marks_float32: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._marks_float32 = marks_float32
        # By id. Each tensor is kept, so that no other gets its id.
        self._nodes: dict[int, tuple[Any, Node]] = {}
        # The line of each step of autograd, by its number.
        self._lines: dict[int, Place] = {}
        # The operators that are being decomposed. They are fused, so nothing inside them rounds.
        self._fused: list[Any] = []
        self._place = users_line()
        # The indices and masks that depend on no input, by id. Each becomes a constant only if it is used.
        self._exact: dict[int, Any] = {}
        # Whether a constant was read from a tensor that the function did not make.
        self.has_read_values = False

    def bind(self, tensor: Any, node: Node) -> None:
        self._nodes[id(tensor)] = tensor, node

    def node(self, tensor: Any) -> Node:
        if id(tensor) not in self._nodes:
            if isinstance(tensor, FakeTensor):
                raise Unsupported("a tensor that it kept from an earlier call", self._place)
            self.has_read_values |= id(tensor) not in self._exact
            self.bind(tensor, constant_of(tensor))
        return self._nodes[id(tensor)][1]

    def _line(self) -> Place:
        if (step := torch._C._current_autograd_node()) is not None:
            return self._lines.get(step._sequence_nr(), self._place)
        self._lines.setdefault(torch.autograd._get_sequence_nr() - 1, line := users_line())
        return line

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        self._place = self._place if self._fused else self._line()
        try:
            with nodes.placed(self._place):
                return self._lowered(op, args, kwargs or {})
        except (DataDependentOutputException, DynamicOutputShapeException):
            name = "item, bool or int" if op is torch.ops.aten._local_scalar_dense.default else str(op)
            raise Unsupported(VALUES_NEEDED.format(name), self._place) from None
        except Untraceable as error:
            raise error if isinstance(error, Unsupported) else Unsupported(str(error), self._place) from None

    def _lowered(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags and op not in decomposition_table.keys() & _MAY_BE_OFF:
            what = f"random numbers ({op}); call .eval() on a module, or pass them in as a tensor"
            raise Unsupported(what, self._place, is_random=True)
        rule, operands = _rule(op), _tensors((args, kwargs))
        if rule is None and any(isinstance(each, FakeTensor) for each in operands):
            return self._decomposed(op, args, kwargs)
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        # What depends on no input has real values. Of those, literals, indices and masks are exact.
        is_whole = not any(isinstance(each, FakeTensor) or each.is_floating_point() for each in _tensors(result))
        is_literal = op is torch.ops.aten.lift_fresh.default and not isinstance(result, FakeTensor)
        if is_whole or is_literal:
            is_known = all(id(each) in self._exact or id(each) in self._nodes for each in operands)
            self.has_read_values |= not (is_known or is_literal)
            self._exact |= {id(each): each for each in _tensors(result)}
            return result
        if rule is None:
            return self._decomposed(op, args, kwargs)
        if any(each.is_complex() for each in (*operands, *_tensors(result))):
            raise Untraceable(f"complex numbers ({op})")
        values = self._applied(op, rule, args, kwargs, results[0]) if any(t.numel() for t in _tensors(result)) else 0
        values = values if isinstance(values, tuple | list) else [values] * len(results)
        # A Python number or a wider tensor is narrowed even by an operator that only picks.
        for tensor, value in zip(results, values, strict=True):
            if tensor is not None:
                is_new = rule.rounds or not operands or any(map(_narrowed_to(tensor), (*args, *operands)))
                self.bind(tensor, self._as_result(value, tensor, is_new))
        return result

    def _applied(self, op: Any, rule: Rule, args: Sequence[Any], kwargs: dict[str, Any], first: Any) -> Any:
        def operand(tensor: Any) -> Operand:
            node = self.node(tensor)
            is_converted = kwargs.get("dtype") is not None or torch.Tag.pointwise in op.tags
            if is_converted and rule.rounds and first.is_floating_point() and _narrowed_to(first)(tensor):
                node = self._cast(node, torch_format(first.dtype))
            return Operand(node, tensor)

        options = {key: value for key, value in kwargs.items() if key not in _ABOUT_THE_RESULT}
        given, options = tree_map_only(torch.Tensor, operand, (args, options))
        if first.dtype == torch.bool and torch.Tag.pointwise in op.tags and len(args) == 2:
            given = [self._compared(each, torch.result_type(*args)) for each in given]
        return rule.formula(*[tuple(first.shape)] * rule.takes_shape, *given, **options)

    def _compared(self, value: Any, dtype: Any) -> Any:
        """PyTorch compares with a number after rounding it to the tensor's dtype."""
        is_number = isinstance(value, int | float) and dtype.is_floating_point
        return Traced(self._cast(nodes.constant(value), torch_format(dtype))) if is_number else value

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented
        if op not in self._fused and not op._schema.is_mutable:
            self._fused.append(op)
            try:
                with self:
                    result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
            finally:
                self._fused.pop()
        if result is NotImplemented:
            if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
                raise DataDependentOutputException(op)
            raise Untraceable(
                f"{(self._fused or [op])[0]}, which opbench does not support; write it in other operators"
            )
        given = set(map(id, _tensors((args, kwargs))))
        for tensor in _tensors(result):
            if id(tensor) not in given and not op.is_view:
                self.bind(tensor, self._as_result(self.node(tensor), tensor, True))
        return result

    def _cast(self, node: Node, fmt: Format) -> Node:
        if (
            fmt.is_float
            and fmt.bits > 8
            and (not _UNFUSED.issuperset(self._fused) or (fmt == FLOAT32 and not self._marks_float32))
        ):
            return node if nodes.type_of(node) is Type.FLOAT else nodes.converted(node, Type.FLOAT)
        if node.kind is Kind.CONSTANT and not node.shape and fmt.is_float and _is_held(node.detail, fmt):
            return nodes.converted(node, Type.FLOAT)
        is_whole = nodes.type_of(node) is Type.INTEGER
        return _wrapped_around(node, fmt) if is_whole and fmt.is_integer and 1 < fmt.bits < 64 else cast(node, fmt)

    def _as_result(self, value: Any, tensor: Any, is_new: bool) -> Node:
        node, fmt, shape = node_of(value if tensor.numel() else 0), torch_format(tensor.dtype), tuple(tensor.shape)
        # Beneath a reshape, which may then cancel against the next.
        source = node.args[0] if node.kind is Kind.RESHAPE else node
        if is_new or nodes.type_of(node) is not (Type.FLOAT if fmt.is_float else _whole_type(fmt)):
            node = nodes.reshape(self._cast(source, fmt), node.shape)
        return nodes.reshape(node, shape) if node.size == tensor.numel() else nodes.broadcast(node, shape)


# PyTorch's own kernels for these round after each step, as their decompositions do.
_UNFUSED = {torch.ops.aten.linalg_cross.default}
# Random only while training, which their decompositions show.
_MAY_BE_OFF = {torch.ops.aten.native_dropout.default, torch.ops.aten.rrelu_with_noise_functional.default}


def _whole_type(fmt: Format) -> Type:
    return Type.BOOL if fmt.bits == 1 else Type.INTEGER


def _is_held(number: Any, fmt: Format) -> bool:
    return bool(round_to(np.asarray(number, np.float64), fmt) == number)


def _narrowed_to(result: Any) -> Callable[[Any], bool]:
    """Whether an argument has values that the result's dtype lacks."""
    fmt = torch_format(result.dtype)

    def is_narrowed(argument: Any) -> bool:
        if isinstance(argument, torch.Tensor):
            return not fmt.holds(torch_format(argument.dtype))
        return isinstance(argument, float) and not (fmt.is_float and _is_held(argument, fmt))

    return is_narrowed

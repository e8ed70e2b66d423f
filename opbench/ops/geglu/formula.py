from collections.abc import Mapping
from typing import Any

from opbench.arrays.formats import Shape
from opbench.formula.maths import pointwise, stored
from opbench.formula.operator import Attributes, Operator, ShapeError, Shapes, Tensor, checked_axis
from opbench.ops import _gated


def geglu(x: Any, *, dim: int, approximate: str, activate_left: bool) -> tuple[Any, ...]:
    value, gate = _gated.value_and_gate(x, dim, activate_left)
    gelu = pointwise(_gated.GELU[approximate], gate)
    return value * stored(gelu), gelu


def _shapes(op: Operator, shape: Shape, attributes: Attributes, sizes: Mapping[str, int]) -> Shapes:
    dim = checked_axis("dim", attributes["dim"], shape)
    if shape[dim] % 2:
        raise ShapeError(f"x is split in two along dim {attributes['dim']}, so {shape[dim]} must be even")
    halved = (*shape[:dim], shape[dim] // 2, *shape[dim + 1 :])
    return {"x": shape, "y": halved, "gelu": halved}


OPERATOR = Operator(
    name="geglu",
    summary="value * GELU(gate), where both are halves of x along dim",
    formula=geglu,
    inputs=(Tensor("x", "... 2M"),),
    outputs=(Tensor("y", "... M"), Tensor("gelu", "... M", optional=True)),
    attributes=_gated.ATTRIBUTES,
    shapes=_shapes,
    partition=_gated.partition,
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.geglu.kernel:run",
    torch_kernel="opbench.ops.geglu.torch:geglu",
)

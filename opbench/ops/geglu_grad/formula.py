from collections.abc import Mapping
from typing import Any

import numpy as np

from opbench.arrays.formats import Array, Format, Shape
from opbench.arrays.lookup import rounded_function
from opbench.formula.maths import pointwise, stored
from opbench.formula.operator import Attributes, Operator, Shapes, Tensor, checked_axis
from opbench.ops import _gated


def geglu_grad(dy: Any, x: Any, gelu: Any, *, dim: int, approximate: str, activate_left: bool) -> Any:
    value, gate = _gated.value_and_gate(x, dim, activate_left)
    d_value = gelu * dy
    d_gate = stored(value * dy) * pointwise(_gated.GELU_SLOPE[approximate], gate)
    return np.concatenate([d_gate, d_value] if activate_left else [d_value, d_gate], axis=dim)


def _forward_gelu(x: Any, *, dim: int, approximate: str, activate_left: bool) -> Any:
    return _gated.GELU[approximate](_gated.value_and_gate(x, dim, activate_left)[1])


def _stored_gelu(x: Array, fmt: Format, *, dim: int, approximate: str, activate_left: bool) -> Array:
    return rounded_function(_gated.GELU[approximate], _gated.value_and_gate(x, dim, activate_left)[1], fmt)


def _shapes(op: Operator, shape: Shape, attributes: Attributes, sizes: Mapping[str, int]) -> Shapes:
    dim = checked_axis("dim", attributes["dim"], shape)
    doubled = (*shape[:dim], 2 * shape[dim], *shape[dim + 1 :])
    return {"dy": shape, "x": doubled, "gelu": shape, "dx": doubled}


OPERATOR = Operator(
    name="geglu_grad",
    summary="The gradient of value * GELU(gate), where both are halves of x along dim",
    formula=geglu_grad,
    inputs=(
        Tensor("dy", "... M"),
        Tensor("x", "... 2M"),
        Tensor("gelu", "... M", derive=_forward_gelu, derive_stored=_stored_gelu),
    ),
    outputs=(Tensor("dx", "... 2M"),),
    attributes=_gated.ATTRIBUTES,
    shapes=_shapes,
    partition=_gated.partition,
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.geglu_grad.kernel:run",
    torch_kernel="opbench.ops.geglu_grad.torch:geglu_grad",
    is_gradient=True,
)

from collections.abc import Mapping
from typing import Any

import numpy as np

from opbench.arrays.formats import Shape
from opbench.formula.maths import sum_of_weights
from opbench.formula.operator import Attribute, Attributes, Operator, Shapes, Tensor, checked_axis
from opbench.formula.partition import Partition


def softmax(x: Any, *, axis: int) -> Any:
    # Kernels built on exp2 scale x by log2(e) before they subtract. Scaling by 1 gives the budget that rounding.
    scaled = x * 1.0
    weights = np.exp(scaled - x.max(axis=axis, keepdims=True))
    return weights / sum_of_weights(weights, axis)


def _shapes(op: Operator, shape: Shape, attributes: Attributes, sizes: Mapping[str, int]) -> Shapes:
    checked_axis("axis", attributes["axis"], shape)
    return {"x": shape, "y": shape}


OPERATOR = Operator(
    name="softmax",
    summary="Softmax along an axis",
    formula=softmax,
    inputs=(Tensor("x", "..."),),
    outputs=(Tensor("y", "..."),),
    attributes=(Attribute("axis", -1, whole=True),),
    shapes=_shapes,
    partition=lambda op, shapes, attributes: Partition.along(attributes["axis"], shapes, ("x", "y")),
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.softmax.kernel:run",
    torch_kernel="opbench.ops.softmax.torch:softmax",
)

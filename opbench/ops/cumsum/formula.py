from collections.abc import Mapping
from typing import Any

from opbench.arrays.formats import Shape
from opbench.formula.maths import running_totals
from opbench.formula.operator import Attribute, Attributes, Operator, Shapes, Tensor, checked_axis
from opbench.formula.partition import Partition


def cumsum(x: Any, *, axis: int) -> Any:
    """The partition has moved `axis` to the end."""
    return running_totals(x)


def _shapes(op: Operator, shape: Shape, attributes: Attributes, sizes: Mapping[str, int]) -> Shapes:
    checked_axis("axis", attributes["axis"], shape)
    return {"x": shape, "y": shape, "last_row": shape[-1:]}


OPERATOR = Operator(
    name="cumsum",
    summary="Inclusive prefix sums along an axis",
    formula=cumsum,
    inputs=(Tensor("x", "... H"),),
    outputs=(Tensor("y", "... H"), Tensor("last_row", "H", optional=True, tail_of="y")),
    attributes=(Attribute("axis", -1, whole=True),),
    shapes=_shapes,
    partition=lambda op, shapes, attributes: Partition.along(attributes["axis"], shapes, ("x", "y")),
    reduce_length=lambda name, shape, attributes: shape[attributes["axis"]],
    algorithms=("sequential", "sklansky"),
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.cumsum.kernel:run",
    torch_kernel="opbench.ops.cumsum.torch:cumsum",
)

import math
from typing import Any

from opbench.formula.operator import Operator, Tensor


def layernorm_grad_beta(dy: Any, res_for_gamma: Any) -> tuple[Any, ...]:
    """Both outputs are these terms summed over all rows."""
    return dy * res_for_gamma, dy


OPERATOR = Operator(
    name="layernorm_grad_beta",
    summary="LayerNorm's gradients for gamma and beta: sums over all rows",
    formula=layernorm_grad_beta,
    inputs=(Tensor("dy", "... H"), Tensor("res_for_gamma", "... H")),
    outputs=(
        Tensor("pd_gamma", "H", summed=True, often_wider=True),
        Tensor("pd_beta", "H", summed=True, often_wider=True),
    ),
    reduce_length=lambda name, shape, attributes: math.prod(shape[:-1]),
    reused_inputs=("res_for_gamma",),
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.layernorm_grad_beta.kernel:run",
    torch_kernel="opbench.ops.layernorm_grad_beta.torch:layernorm_grad_beta",
    is_gradient=True,
)

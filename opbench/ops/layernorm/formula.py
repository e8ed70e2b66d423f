from typing import Any

import numpy as np

from opbench.formula.maths import row_variance
from opbench.formula.operator import EPSILON, Operator, Tensor


def layernorm(x: Any, gamma: Any, beta: Any, *, epsilon: float) -> tuple[Any, ...]:
    mean = x.mean(axis=-1, keepdims=True)
    centred = x - mean
    inv_std = 1 / np.sqrt(row_variance(centred) + epsilon)
    return centred * inv_std * gamma + beta, mean[..., 0], inv_std[..., 0]


OPERATOR = Operator(
    name="layernorm",
    summary="LayerNorm over the last axis, with the biased variance",
    formula=layernorm,
    inputs=(Tensor("x", "... H"), Tensor("gamma", "H"), Tensor("beta", "H")),
    outputs=(
        Tensor("y", "... H"),
        Tensor("mean", "...", optional=True, often_wider=True),
        Tensor("inv_std", "...", optional=True, often_wider=True),
    ),
    attributes=(EPSILON,),
    reduce_length=lambda name, shape, attributes: 1 if name == "y" else shape[-1],
    algorithms=("block", "welford"),
    chips=("mi300",),
    tiled_kernel="opbench.ops.layernorm.kernel:run",
    torch_kernel="opbench.ops.layernorm.torch:layernorm",
)

from dataclasses import replace
from typing import Any

import numpy as np

from opbench.formula.maths import stored
from opbench.formula.operator import EPSILON, Operator, Tensor


def rmsnorm(x: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
    inv_rms = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
    return stored(x * inv_rms) * gamma, inv_rms[..., 0]


OPERATOR = Operator(
    name="rmsnorm",
    summary="RMSNorm over the last axis",
    formula=rmsnorm,
    inputs=(Tensor("x", "... H"), Tensor("gamma", "H")),
    outputs=(Tensor("y", "... H"), Tensor("inv_rms", "...", optional=True, often_wider=True)),
    attributes=(replace(EPSILON, default=1e-6),),
    reduce_length=lambda name, shape, attributes: 1 if name == "y" else shape[-1],
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.rmsnorm.kernel:run",
    torch_kernel="opbench.ops.rmsnorm.torch:rmsnorm",
)

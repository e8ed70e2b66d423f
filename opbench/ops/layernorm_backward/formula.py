import math
from typing import Any

import numpy as np

from opbench.formula.maths import row_variance, saved
from opbench.formula.operator import EPSILON, Operator, Tensor


def layernorm_backward(dy: Any, x: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
    """pd_gamma and pd_beta are the last two results summed over all rows."""
    mean = x.mean(axis=-1, keepdims=True)
    centred = x - mean
    variance = saved(row_variance(centred))
    inv_std = saved(1 / np.sqrt(variance + saved(epsilon, like=x)))
    kept_mean = saved(mean)
    normalised = saved((centred if kept_mean is mean else x - kept_mean) * inv_std)
    scaled = dy * gamma
    slope = (scaled * normalised).mean(axis=-1, keepdims=True)
    pd_x = (scaled - scaled.mean(axis=-1, keepdims=True) - normalised * slope) * inv_std
    return pd_x, dy * normalised, dy


OPERATOR = Operator(
    name="layernorm_backward",
    summary="LayerNorm's whole gradient, as autograd defines it",
    formula=layernorm_backward,
    inputs=(Tensor("dy", "... H"), Tensor("x", "... H"), Tensor("gamma", "H")),
    outputs=(
        Tensor("pd_x", "... H"),
        Tensor("pd_gamma", "H", summed=True, often_wider=True),
        Tensor("pd_beta", "H", summed=True, often_wider=True),
    ),
    attributes=(EPSILON,),
    reduce_length=lambda name, shape, attributes: 1 if name == "pd_x" else math.prod(shape[:-1]),
    algorithms=("sqrt", "exp_ln"),
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.layernorm_backward.kernel:run",
    torch_kernel="opbench.ops.layernorm_backward.torch:layernorm_backward",
    is_gradient=True,
)

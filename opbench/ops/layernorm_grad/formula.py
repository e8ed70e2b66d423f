from typing import Any

import numpy as np

from opbench.formula.maths import rounding_residue, stored
from opbench.formula.operator import EPSILON, Operator, Tensor


def layernorm_grad(dy: Any, x: Any, variance: Any, mean: Any, gamma: Any, *, epsilon: float) -> tuple[Any, ...]:
    inv_std = 1 / np.sqrt(variance + stored(epsilon, like=x))
    centred = x - mean
    normalised = centred * inv_std
    scaled = dy * gamma
    slope = (scaled * normalised).mean(axis=-1, keepdims=True)
    # Zero when `mean` is exactly x's, so the textbook gradient has no such term.
    drift = rounding_residue(centred.mean(axis=-1, keepdims=True), of=mean)
    offset = scaled.mean(axis=-1, keepdims=True) - drift * inv_std * slope
    return (scaled - offset - normalised * slope) * inv_std, normalised


OPERATOR = Operator(
    name="layernorm_grad",
    summary="LayerNorm's gradient for x, from saved statistics",
    formula=layernorm_grad,
    inputs=(
        Tensor("dy", "... H"),
        Tensor("x", "... H"),
        Tensor("variance", "... 1", derive=lambda x, **attributes: x.var(axis=-1, keepdims=True)),
        Tensor("mean", "... 1", derive=lambda x, **attributes: x.mean(axis=-1, keepdims=True)),
        Tensor("gamma", "H"),
    ),
    outputs=(Tensor("pd_x", "... H"), Tensor("res_for_gamma", "... H")),
    attributes=(EPSILON,),
    algorithms=("sqrt", "exp_ln"),
    reused_inputs=("dy", "x"),
    chips=("ascend910b", "ascend310p", "ascend950"),
    tiled_kernel="opbench.ops.layernorm_grad.kernel:run",
    torch_kernel="opbench.ops.layernorm_grad.torch:layernorm_grad",
    is_gradient=True,
)

from typing import Any

import torch


def layernorm_backward(dy: Any, x: Any, gamma: Any, epsilon: float) -> Any:
    """The two calls that autograd makes."""
    width, beta = x.shape[-1:], torch.zeros_like(gamma)
    _, mean, inv_std = torch.native_layer_norm(x, width, gamma, beta, epsilon)
    return torch.ops.aten.native_layer_norm_backward(dy, x, width, mean, inv_std, gamma, beta, [True, True, True])

from typing import Any

import torch


def layernorm(x: Any, gamma: Any, beta: Any, epsilon: float, normalized_axes: int) -> Any:
    return torch.native_layer_norm(x, x.shape[-normalized_axes:], gamma, beta, epsilon)

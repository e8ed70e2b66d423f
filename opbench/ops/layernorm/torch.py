from typing import Any

import torch


def layernorm(x: Any, gamma: Any, beta: Any, epsilon: float) -> Any:
    return torch.native_layer_norm(x, x.shape[-1:], gamma, beta, epsilon)

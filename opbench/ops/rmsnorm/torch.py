from typing import Any

import torch


def rmsnorm(x: Any, gamma: Any, epsilon: float) -> Any:
    """PyTorch's public function does not give inv_rms."""
    return torch.nn.functional.rms_norm(x, x.shape[-1:], gamma, epsilon)

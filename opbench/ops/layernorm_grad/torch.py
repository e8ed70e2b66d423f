from typing import Any

import torch


def layernorm_grad(dy: Any, x: Any, variance: Any, mean: Any, gamma: Any, epsilon: float) -> Any:
    # PyTorch takes inv_std, not the variance. Making it in float32 adds no loss of our own.
    mean, inv_std = mean.float().contiguous(), torch.rsqrt(variance.float() + epsilon).contiguous()
    # The CPU kernel wants gamma in the statistics' dtype.
    gamma = gamma.float() if x.device.type == "cpu" else gamma
    wanted = [True, False, False]
    pd_x, _, _ = torch.ops.aten.native_layer_norm_backward(dy, x, x.shape[-1:], mean, inv_std, gamma, None, wanted)
    return pd_x, ((x - mean) * inv_std).to(x.dtype)

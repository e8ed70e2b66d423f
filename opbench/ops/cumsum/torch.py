from typing import Any

import torch


def cumsum(x: Any, axis: int) -> Any:
    y = torch.cumsum(x, axis)
    return y, y.reshape(-1, y.shape[-1])[-1]

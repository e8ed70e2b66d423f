from typing import Any

import torch


def softmax(x: Any, axis: int) -> Any:
    return torch.softmax(x, axis)

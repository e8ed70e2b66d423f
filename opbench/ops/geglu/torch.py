from typing import Any

import torch


def geglu(x: Any, dim: int, approximate: str, activate_left: bool) -> Any:
    left, right = x.chunk(2, dim)
    value, gate = (right, left) if activate_left else (left, right)
    gelu = torch.nn.functional.gelu(gate, approximate="tanh" if approximate == "tanh" else "none")
    return value * gelu, gelu

from typing import Any

import torch


def cumsum(x: Any, axis: int, exclusive: bool, reverse: bool) -> Any:
    terms = torch.atleast_1d(x.flip(axis) if reverse else x)
    if exclusive and x.numel():
        terms = terms.roll(1, axis)
        terms.select(axis, 0).zero_()
    y = torch.cumsum(terms, axis, dtype=x.dtype)
    y = y.flip(axis) if reverse else y
    return y, y.reshape(-1, y.shape[-1])[-1] if y.numel() else y.flatten()

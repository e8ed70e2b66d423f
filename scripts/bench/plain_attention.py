"""Attention as a user would write it, with nothing to say how it splits into blocks."""

import numpy as np

import opbench


@opbench.operator(inputs={"q": "S D", "k": "S D", "v": "S D"}, outputs={"o": "S D"})
def plain_attention(q, k, v):
    scores = q @ k.T / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v

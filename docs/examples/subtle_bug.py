import numpy as np


def layernorm(x, gamma, beta, epsilon):
    wide = x.astype(np.float32)
    centred = wide - wide.mean(axis=-1, keepdims=True)
    variance = (centred * centred).sum(axis=-1, keepdims=True) / (x.shape[-1] - 1)
    normalised = centred / np.sqrt(variance + epsilon)
    y = normalised * gamma.astype(np.float32) + beta.astype(np.float32)
    return y.astype(x.dtype)

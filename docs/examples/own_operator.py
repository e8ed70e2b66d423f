"""opbench run docs/examples/own_operator.yaml --backend docs/examples/own_operator.py:kernel"""

import numpy as np

import opbench


@opbench.operator(inputs={"x": "... n", "w": "n"}, outputs={"y": "... n"}, rowwise=True)
def scaled_l2(x, w, *, epsilon=1e-6):
    """Each row divided by its length, times a weight."""
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + epsilon) * w


def kernel(x, w, epsilon):
    wide = x.astype(np.float32)
    scale = 1 / np.sqrt(np.einsum("...n,...n->...", wide, wide) + np.float32(epsilon))
    return (wide * scale[..., None] * w.astype(np.float32)).astype(x.dtype)

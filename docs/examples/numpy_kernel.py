"""opbench run cases/rmsnorm.yaml --backend docs/examples/numpy_kernel.py"""

import numpy as np


def rmsnorm(x, gamma, epsilon):
    wide = x.astype(np.float32)
    inv_rms = 1 / np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    y = wide * inv_rms * gamma.astype(np.float32)
    return y.astype(x.dtype), inv_rms

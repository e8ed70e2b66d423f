"""pytest docs/examples/test_softmax.py"""

import numpy as np
import pytest

import opbench


def softmax(x, axis):
    wide = x.astype(np.float32)
    weights = np.exp(wide - wide.max(axis, keepdims=True))
    return (weights / weights.sum(axis, keepdims=True)).astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_ragged_shapes(dtype):
    opbench.check("softmax", softmax, shape=[[7, 769], [2, 3, 100]], dtype=dtype, axis=[0, -1])


def test_large_logits():
    opbench.check("softmax", softmax, shape=[16, 500], dtype="float32", inputs={"x": {"mean": 200, "std": 10}})

"""The check that people write by hand in PyTorch on the CPU: python torch_script.py OP 8x512x4096

Seeded normal inputs, a float64 reference, a float32 kernel and assert_close, on PyTorch's own fused kernels.
"""

import sys

import torch
from torch.nn import functional


def layernorm(x, gamma, beta):
    return [functional.layer_norm(x, x.shape[-1:], gamma, beta, 1e-5)]


def layernorm_grad(dy, x, variance, mean, gamma):
    inv_std = torch.rsqrt(variance + 1e-5)
    only_x = [True, False, False]
    pd_x = torch.ops.aten.native_layer_norm_backward(dy, x, x.shape[-1:], mean, inv_std, gamma, None, only_x)[0]
    return [pd_x, (x - mean) * inv_std]


def layernorm_grad_beta(dy, res_for_gamma):
    return [(dy * res_for_gamma).sum((0, 1)), dy.sum((0, 1))]


def cumsum(x):
    return [x.cumsum(-1)]


def geglu_grad(dy, x, gelu):
    value, gate = x.chunk(2, -1)
    return [torch.cat([gelu * dy, torch.ops.aten.gelu_backward(value * dy, gate, approximate="tanh")], -1)]


def make_inputs(op, shape):
    torch.manual_seed(0)

    def normal(*sizes):
        return torch.randn(sizes).half()

    if op == "layernorm":
        return normal(*shape), normal(shape[-1]), normal(shape[-1])
    if op == "layernorm_grad":
        x = normal(*shape)
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        return normal(*shape), x, variance.half(), mean.half(), normal(shape[-1])
    if op == "geglu_grad":
        x = normal(*shape[:-1], 2 * shape[-1])
        return normal(*shape), x, functional.gelu(x[..., shape[-1] :].float(), approximate="tanh").half()
    return [normal(*shape) for _ in range(2 if op == "layernorm_grad_beta" else 1)]


if __name__ == "__main__":
    inputs = make_inputs(sys.argv[1], [int(size) for size in sys.argv[2].split("x")])
    formula = globals()[sys.argv[1]]
    expected = formula(*(each.double() for each in inputs))
    actual = [each.half() for each in formula(*(each.float() for each in inputs))]
    for found, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-2, check_dtype=False)

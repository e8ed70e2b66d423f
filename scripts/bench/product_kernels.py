"""The PyTorch kernels that both opbench and product_script.py test."""

from torch.nn import functional


def matmul(a, b):
    # On a CPU without 16-bit instructions, PyTorch's 16-bit product takes minutes.
    return (a.float() @ b.float()).to(a.dtype)


def attention(q, k, v, causal=True):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

"""One call of opbench.assert_close, against the usual float64 reference and torch.testing.assert_close."""

import statistics
import time

import torch
from torch.nn import functional

import opbench

HEADERS = ["Reference", "Dtype", "16.8M: float64 and `torch.testing`, s", "16.8M: opbench, s", "[32, 256]: opbench, ms"]
LARGE, SMALL = (8, 512, 4096), (32, 256)


def layer_norm(x, w):
    return functional.layer_norm(x, w.shape, w, w)


def llama_norm(x, w):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def softmax(x, w):
    return x.softmax(-1)


def swiglu(x, w):
    return functional.silu(x) * w


def ours(actual, reference, args):
    opbench.assert_close(actual, reference, args)


def usual(actual, reference, args):
    expected = reference(*(each.double() for each in args))
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=2e-2, check_dtype=False)


def medians(checks, reference, shape, dtype, rounds):
    """Of interleaved calls, after one each to warm up."""
    torch.manual_seed(0)
    args = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype)
    actual, seconds = reference(*args), [[] for _ in checks]
    for _ in range(rounds + 1):
        for check, own in zip(checks, seconds, strict=True):
            started = time.perf_counter()
            check(actual, reference, args)
            own.append(time.perf_counter() - started)
    return [statistics.median(each[1:]) for each in seconds]


def rows(rounds):
    for reference in (layer_norm, llama_norm, softmax, swiglu):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            large = medians([usual, ours], reference, LARGE, dtype, rounds)
            (small,) = medians([ours], reference, SMALL, dtype, 10 * rounds)
            yield [
                reference.__name__,
                str(dtype).removeprefix("torch."),
                *(f"{each:.2f}" for each in large),
                f"{small * 1e3:.1f}",
            ]

"""The independent kernels are evidence about opbench only if they are what they claim to be."""

from collections import Counter

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from opbench import ops
from tests.kernels import FAULTY, SOUND, UNLISTED

torch = pytest.importorskip("torch")
functional = torch.nn.functional

DTYPES = {"float16": np.float16, "bfloat16": bfloat16, "float32": np.float32}
SHAPE = (2, 5, 301)
WIDTH = SHAPE[-1]

GATED = [
    {"dim": -1, "approximate": "tanh", "activate_left": False},
    {"dim": 1, "approximate": "erf", "activate_left": True},
]
ATTRIBUTES = {
    "layernorm": [{"epsilon": 0.125}],
    "layernorm_grad": [{"epsilon": 0.125}],
    "layernorm_grad_beta": [{}],
    "cumsum": [{"axis": -1}, {"axis": 1}],
    "geglu_grad": GATED,
    "layernorm_backward": [{"epsilon": 0.125}],
    "geglu": GATED,
    "rmsnorm": [{"epsilon": 0.125}],
    "softmax": [{"axis": -1}, {"axis": 0}],
}


def make_inputs(op, attributes, dtype):
    doubled = list(SHAPE)
    doubled[attributes.get("dim", -1)] *= 2
    statistic = (*SHAPE[:-1], 1)
    shapes = {
        "layernorm": {"x": SHAPE, "gamma": WIDTH, "beta": WIDTH},
        "layernorm_grad": {"dy": SHAPE, "x": SHAPE, "variance": statistic, "mean": statistic, "gamma": WIDTH},
        "layernorm_grad_beta": {"dy": SHAPE, "res_for_gamma": SHAPE},
        "geglu_grad": {"dy": SHAPE, "x": doubled, "gelu": SHAPE},
        "layernorm_backward": {"dy": SHAPE, "x": SHAPE, "gamma": WIDTH},
        "geglu": {"x": doubled},
        "rmsnorm": {"x": SHAPE, "gamma": WIDTH},
    }.get(op, {"x": SHAPE})
    random = np.random.default_rng(0)
    inputs = {}
    for name, shape in shapes.items():
        # The given statistics are unrelated to x, so a kernel that recomputes them stands out.
        values = random.uniform(0.5, 2, shape) if name == "variance" else random.normal(0.5, 1, shape)
        inputs[name] = values.astype(dtype)
        inputs[name].flags.writeable = False
    return inputs


def layernorm(x, gamma, beta, epsilon):
    y, mean, inv_std = torch.native_layer_norm(x, [WIDTH], gamma, beta, epsilon)
    return {"y": y, "mean": mean[..., 0], "inv_std": inv_std[..., 0]}


def layernorm_grad(dy, x, variance, mean, gamma, epsilon):
    def with_value(given, computed):
        return given + (computed - computed.detach())

    # The statistics take the given values, but pass gradients on as if computed from x.
    centred = x - with_value(mean, x.mean(-1, keepdim=True))
    normalised = centred * (with_value(variance, centred.square().mean(-1, keepdim=True)) + epsilon).rsqrt()
    (pd_x,) = torch.autograd.grad((normalised * gamma * dy).sum(), x)
    return {"pd_x": pd_x, "res_for_gamma": normalised}


def layernorm_grad_beta(dy, res_for_gamma):
    return {"pd_gamma": (dy * res_for_gamma).sum((0, 1)), "pd_beta": dy.sum((0, 1))}


def layernorm_backward(dy, x, gamma, epsilon):
    beta = torch.zeros_like(gamma, requires_grad=True)
    y = functional.layer_norm(x, [WIDTH], gamma, beta, epsilon)
    gradients = torch.autograd.grad((y * dy).sum(), (x, gamma, beta))
    return dict(zip(("pd_x", "pd_gamma", "pd_beta"), gradients, strict=True))


def cumsum(x, axis):
    y = x.cumsum(axis)
    return {"y": y, "last_row": y[-1, -1]}


def geglu(x, dim, approximate, activate_left, saved=None):
    w, z = x.chunk(2, dim)[:: -1 if activate_left else 1]
    gelu = functional.gelu(z, approximate="none" if approximate == "erf" else "tanh")
    if saved is not None:
        gelu = saved + (gelu - gelu.detach())
    return {"y": w * gelu, "gelu": gelu}


def geglu_grad(dy, x, gelu, **attributes):
    return {"dx": torch.autograd.grad((geglu(x, saved=gelu, **attributes)["y"] * dy).sum(), x)[0]}


def rmsnorm(x, gamma, epsilon):
    inv_rms = (x.square().mean(-1) + epsilon).rsqrt()
    return {"y": functional.rms_norm(x, [WIDTH], gamma, epsilon), "inv_rms": inv_rms}


def softmax(x, axis):
    return {"y": x.softmax(axis)}


REFERENCES = {op: globals()[op] for op in ATTRIBUTES}


def results(kernels, op):
    """Run each kernel of `op`, check the form of its outputs, and yield them beside PyTorch's in float64."""
    for dtype_name, dtype in DTYPES.items():
        for attributes in ATTRIBUTES[op]:
            inputs = make_inputs(op, attributes, dtype)
            tensors = {name: torch.tensor(v.astype(float), requires_grad=True) for name, v in inputs.items()}
            expected = REFERENCES[op](**tensors, **attributes)
            for kernel in kernels:
                if kernel.op != op or dtype_name not in kernel.dtypes:
                    continue
                label = f"{kernel.name} {dtype_name} {attributes}"
                actual = kernel.function(**inputs, **attributes)
                assert actual.keys() == expected.keys(), label
                for name, values in actual.items():
                    assert (values.shape, values.dtype) == (tuple(expected[name].shape), dtype), label
                    yield f"{label} {name}", values, expected[name].detach().numpy()


@pytest.mark.parametrize("op", ATTRIBUTES)
def test_sound_kernels_agree_with_pytorch(op):
    for label, actual, expected in results(SOUND, op):
        # Room for two roundings to storage, and for float32 noise at the scale of the tensor.
        rtol, atol = 1.01 * float(finfo(actual.dtype).eps), 2e-6 * np.abs(expected).max()
        np.testing.assert_allclose(actual.astype(float), expected, rtol, atol, err_msg=label)


@pytest.mark.parametrize("op", ATTRIBUTES)
@pytest.mark.parametrize("kernels", [FAULTY, UNLISTED], ids=["faulty", "unlisted"])
def test_faulty_kernels_return_well_formed_outputs(kernels, op):
    assert list(results(kernels, op))


def test_labels_are_consistent():
    names = Counter((kernel.op, kernel.name) for kernel in SOUND + FAULTY + UNLISTED)
    assert max(names.values()) == 1
    assert {op for op, _ in names} == set(ops.builtin_names())
    assert all(kernel.fault is None for kernel in SOUND)
    assert all(kernel.fault for kernel in FAULTY + UNLISTED)
    assert not {kernel.fault for kernel in FAULTY} & {kernel.fault for kernel in UNLISTED}

"""Each seed kernel against a scalar transcription of its published arithmetic."""

import pytest

from tests import scalar
from tests.simulating import assert_same_bits, run_kernel
from tests.support import DTYPES, one_case

CHIPS = ("ascend910b", "ascend310p", "ascend950")
ON_CHIPS = pytest.mark.parametrize(
    ("chip", "dtype"),
    [(chip, dtype) for chip in CHIPS for dtype in DTYPES if (chip, dtype) != ("ascend310p", "bfloat16")],
)
MINUS_ZERO = {"dist": "constant", "value": -0.0}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 5, 16, 64, 100, 255, 520, 769, 1032, 2050, 4099, 4104])
def test_layernorm_on_the_device(width, dtype):
    case = one_case("layernorm", (2, width), dtype, inputs={"x": {"mean": 1}})
    inputs, found, _ = run_kernel(case)
    assert_same_bits(found, scalar.layernorm(**inputs, epsilon=1e-5, dtype=dtype))


@pytest.mark.parametrize("algorithm", ["block", "welford"])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        ("float32", {}),
        ("bfloat16", {"rounding": "truncate"}),
        ("float16", {"compute": "float16"}),
        ("float32", {"compute": "bfloat16", "rounding": "truncate"}),
    ],
)
@pytest.mark.parametrize("width", [13, 300])
def test_layernorm_precisions(width, dtype, precision, algorithm):
    case = one_case("layernorm", (3, width), dtype, precision=precision, sim={"algorithm": algorithm})
    inputs, found, _ = run_kernel(case)
    assert_same_bits(found, scalar.layernorm(**inputs, epsilon=1e-5, dtype=dtype, algorithm=algorithm, **precision))


@pytest.mark.parametrize("width", [1, 3, 16, 70])
def test_layernorm_special_values(width):
    inputs, found, _ = run_kernel(one_case("layernorm", (12, width), inputs={"x": {"dist": "special", "rate": 0.1}}))
    assert_same_bits(found, scalar.layernorm(**inputs, epsilon=1e-5, dtype="float32"))


def scalar_grad(inputs, **options):
    flat = {name: tensor.ravel() if name in ("mean", "variance") else tensor for name, tensor in inputs.items()}
    return scalar.layernorm_grad(**flat, **options)


@ON_CHIPS
@pytest.mark.parametrize("algorithm", ["sqrt", "exp_ln"])
@pytest.mark.parametrize("width", [1, 24, 64, 203])
def test_layernorm_grad(chip, dtype, algorithm, width):
    sim = {"chip": chip, "algorithm": algorithm, "reuse_source": True}
    case = one_case("layernorm_grad", (3, width), dtype, inputs={"x": {"std": 0.01}}, sim=sim)
    inputs, found, _ = run_kernel(case)
    assert_same_bits(found, scalar_grad(inputs, epsilon=1e-5, dtype=dtype, chip=chip, algorithm=algorithm))


@pytest.mark.parametrize("width", [16, 64, 96, 128])
@pytest.mark.parametrize("dy", [0.0, -0.0])
def test_layernorm_grad_signs_of_zero(width, dy):
    sources = {"dy": {"dist": "constant", "value": dy}, "gamma": {"dist": "uniform", "low": 1, "high": 2}}
    inputs, found, _ = run_kernel(one_case("layernorm_grad", (2, width), inputs=sources))
    assert_same_bits(found, scalar_grad(inputs, epsilon=1e-5, dtype="float32"), ["pd_x", "res_for_gamma"])


@ON_CHIPS
@pytest.mark.parametrize("shape", [(1, 1), (70, 5), (9, 48)])
@pytest.mark.parametrize("dy", [{"std": 1}, {"std": 20000}, MINUS_ZERO])
def test_layernorm_grad_beta(chip, dtype, shape, dy):
    case = one_case("layernorm_grad_beta", shape, dtype, inputs={"dy": dy}, sim={"chip": chip, "tmp_bytes": 1024})
    inputs, found, _ = run_kernel(case)
    assert_same_bits(found, scalar.layernorm_grad_beta(**inputs, dtype=dtype, chip=chip))


@ON_CHIPS
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("x", [{"std": 1}, {"std": 15000}, MINUS_ZERO])
def test_cumsum(chip, dtype, axis, x):
    for algorithm in ["sequential", "sklansky"] if chip == "ascend950" else ["sequential"]:
        case = one_case(
            "cumsum", (19, 37), dtype, axis=axis, inputs={"x": x}, sim={"chip": chip, "algorithm": algorithm}
        )
        inputs, found, _ = run_kernel(case)
        wanted = scalar.cumsum(inputs["x"], last_axis=axis == -1, dtype=dtype, chip=chip, algorithm=algorithm)
        assert_same_bits(found, wanted)


@ON_CHIPS
@pytest.mark.parametrize("shape", [(40, 5), (3, 48)])
@pytest.mark.parametrize("std", [0.001, 4, 300])
def test_geglu_grad(chip, dtype, shape, std):
    for approximate, left in [("tanh", False), ("tanh", True), *([("erf", False)] if chip != "ascend310p" else [])]:
        attributes = {"approximate": approximate, "activate_left": left}
        sources = {"x": {"std": std}, "dy": {"std": std}}
        case = one_case("geglu_grad", shape, dtype, inputs=sources, sim={"chip": chip}, **attributes)
        inputs, found, _ = run_kernel(case)
        assert_same_bits(found, scalar.geglu_grad(**inputs, dtype=dtype, chip=chip, **attributes))

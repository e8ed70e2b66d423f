"""Unusual cases go through the simulator and pass `auto`, or are declined."""

import pytest

from opbench.cases.inputs import make_problem
from opbench.errors import Declined
from opbench.judge.verdicts import judge
from opbench.sim.simulator import simulate
from tests.support import one_case

SPECIAL = {"dist": "special", "rate": 0.03}
FOREIGN = {"dist": "uniform", "low": 1, "high": 2}


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "keys"),
    [
        ("softmax", (), "float16", {}),
        ("softmax", (3, 70), "float64", {}),
        ("layernorm_grad_beta", (0, 8), "float32", {}),
        ("matmul", (3, 0), "float16", {}),
        ("matmul", (9, 100), "float32", {"precision": {"accumulate": "fp22"}}),
        ("matmul", (9, 100), "float64", {}),
        ("attention", (1, 2, 0, 8), "bfloat16", {}),
        ("attention", (1, 2, 40, 8), "float8_e4m3fn", {}),
        ("cumsum", (5, 70), "bool", {"axis": 0}),
        ("layernorm", (3, 70), "float64", {"sim": {"chip": "ascend950"}}),
        ("layernorm_backward", (3, 70), "float32", {"inputs": {"mean": FOREIGN}}),
        ("layernorm_backward", (3, 70), "float32", {"inputs": {"inv_std": FOREIGN}}),
        ("layernorm_backward", (3, 70), "float64", {"inputs": {"mean": True, "inv_std": True}}),
        ("quantize", (50, 13), "float32", {"inputs": {"x": SPECIAL}}),
        ("quantize", (50, 13), "float32", {"inputs": {"x": SPECIAL}, "scheme": "mx"}),
    ],
)
def test_it_passes(op, shape, dtype, keys):
    case = one_case(op, shape, dtype, **keys)
    problem = make_problem(case)
    assert judge(problem, simulate(problem, case.machine).outputs, case.tolerances).passed


def test_a_kernel_that_lacks_a_dtype_declines():
    case = one_case("geglu", (2, 8), "float64")
    with pytest.raises(Declined, match="have no float64"):
        simulate(make_problem(case), case.machine)


@pytest.mark.parametrize(
    ("op", "shape", "name", "given"),
    [
        ("attention", (2, 4, 6, 8), "v", [2, 1, 6, 8]),
        ("attention", (2, 4, 6, 8), "k", [4, 6, 8]),
        ("cross_entropy", (6, 8), "target", [1]),
        ("layernorm_grad_beta", (6, 8), "res_for_gamma", [8]),
        ("layernorm", (8, 8), "gamma", [8, 1]),
    ],
)
def test_a_kernel_that_cannot_broadcast_an_input_declines(op, shape, name, given):
    case = one_case(op, shape, inputs={name: {"shape": given}})
    with pytest.raises(Declined, match=f" {name} "):
        simulate(make_problem(case), case.machine)

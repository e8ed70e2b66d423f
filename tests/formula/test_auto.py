"""The derived tolerance on kernels written independently of the simulator."""

import math

import numpy as np
import pytest

from opbench import ops
from opbench.arrays import blocks
from opbench.cases.inputs import make_problem
from opbench.cases.select import Selection, load_suite
from opbench.judge.verdicts import Comparison
from tests.conftest import ROOT
from tests.kernels import FAULTY, SOUND, UNLISTED
from tests.stress import MILLION, stress_runs
from tests.support import DTYPES, kernel_outputs, one_case, verdict_of

EVERY_OP = pytest.mark.parametrize("op", ops.builtin_names())


def core(op):
    cases = load_suite(Selection([ROOT / "cases" / f"{op}.yaml"], tags=["core"])).cases
    return [(case, make_problem(case)) for case in cases]


def passes(kernel, case, problem):
    if case.dtype.name not in kernel.dtypes or max(case.shape) > (kernel.max_axis or math.inf):
        return True
    return Comparison(problem, kernel_outputs(kernel.function, case, problem), case.tolerances).passes()


@EVERY_OP
def test_no_false_alarm_on_hard_inputs(op):
    assert [run for seed in range(12) for run in stress_runs(op, seed) if run[1] > 1] == []


@pytest.mark.parametrize("op", ["cumsum", "rmsnorm"])
def test_no_false_alarm_on_an_axis_of_a_million(op):
    assert [run for run in stress_runs(op, 29, MILLION) if run[1] > 1] == []


@EVERY_OP
def test_core_passes_every_sound_kernel(op):
    runs = [(kernel, *each) for each in core(op) for kernel in SOUND if kernel.op == op]
    assert [(kernel.name, case.id) for kernel, case, problem in runs if not passes(kernel, case, problem)] == []


@EVERY_OP
def test_core_fails_every_faulty_kernel_in_every_dtype(op):
    cases = core(op)
    missed = [
        (kernel.name, dtype)
        for kernel in (*FAULTY, *UNLISTED)
        for dtype in kernel.dtypes
        if kernel.op == op and all(passes(kernel, *each) for each in cases if each[0].dtype.name == dtype)
    ]
    assert missed == []


def test_core_is_portable_and_passes_strictly(cli):
    cases = load_suite(Selection([ROOT / "cases"], tags=["core"])).cases
    assert {(case.op.name, case.dtype.name) for case in cases} == {
        (op, d) for op in ops.builtin_names() for d in DTYPES
    }
    for case in cases:
        assert {slot.format for slot in case.slots.values()} == {case.dtype}
        assert not (case.stated_precision or case.xfail or case.sim.xfail or case.sim.stated)
    assert cli("run", ROOT / "cases", "--strict").code == 0


def test_the_measured_term_admits_an_in_order_sum_of_a_constant():
    case = one_case("cumsum", (1, 200_000), inputs={"x": {"dist": "constant", "value": 0.1}})
    (y,) = verdict_of(lambda x, axis: {"y": np.add.accumulate(x, axis)}, case).outputs
    # The error is many times the random-walk model of 2*sqrt(n) roundings.
    assert y.max_rel > 10 * 2 * math.sqrt(200_000) * 2.0**-24
    assert y.passed


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("rtol: 0\natol: 100", "zeros in every output would pass"),
        ("epsilon: 1e-30\ninputs: {x: {dist: constant, value: 3}}", "too ill-conditioned"),
        ("epsilon: 0\ninputs: {x: {dist: constant, value: 0}}", "NaN or Inf although every input is finite"),
    ],
)
def test_a_pass_that_means_little_warns_and_fails_under_strict(cli, write, keys, warning):
    path = write("c.yaml", f"op: layernorm\nshape: [4, 64]\ndtype: float32\n{keys}\n")
    (case,) = cli("run", path, "--json", "-").json["cases"]
    assert case["status"] == "pass"
    assert any(warning in each for each in case["warnings"])
    assert cli("run", path, "--strict").code == 1


@pytest.mark.parametrize(
    ("op", "setting"),
    [
        ("layernorm", "rounding: truncate"),
        ("layernorm_backward", "statistics: storage"),
        ("cumsum", "accumulate: float16"),
    ],
)
def test_a_failure_that_another_precision_would_pass_says_so(cli, write, op, setting):
    head = f"op: {op}\nshape: [16, 200]\ndtype: float16\n"
    (case,) = cli("run", write("c.yaml", f"{head}sim: {{{setting}}}"), "--json", "-").json["cases"]
    assert case["status"] == "fail"
    assert f"precision: {{{setting}}}" in case["message"]
    assert cli("run", write("c.yaml", f"{head}precision: {{{setting}}}")).code == 0


@EVERY_OP
def test_the_simulator_keeps_every_precision_that_a_case_can_promise(cli, write, op):
    precisions = [
        "{compute: float16}", "{compute: bfloat16}", "{compute: float16, accumulate: float32}",
        "{compute: bfloat16, accumulate: float32, rounding: truncate}", "{rounding: truncate, statistics: storage}",
        "{accumulate: bfloat16}", "{overflow: saturate}",
    ]  # fmt: skip
    entries = "".join(f"  - {{name: p{number}, precision: {each}}}\n" for number, each in enumerate(precisions))
    path = write("c.yaml", f"op: {op}\nshape: [[9, 6], [40, 130]]\ndtype: [fp16, bf16, fp32]\ncases:\n{entries}")
    cases = cli("run", path, "--json", "-").json["cases"]
    assert [(case["id"], case["message"]) for case in cases if case["status"] != "pass"] == []


def test_seeds_give_the_pass_rate_and_the_worst_seed(cli, write):
    path = write(
        "c.yaml", "op: cumsum\nshape: [1, 64]\ndtype: float32\nrtol: 0\natol: 1e-6\noutputs: {last_row: false}"
    )
    singles = [cli("run", path, "--set", f"seed={seed}", "--json", "-").json["cases"][0] for seed in range(12)]
    (case,) = cli("run", path, "--seeds", 12, "--json", "-").json["cases"]
    assert 0 < case["seeds_passed"] == sum(each["status"] == "pass" for each in singles) < 12
    worst = max(singles, key=lambda each: each["outputs"][0]["used"])
    assert (case["status"], case["seed"], case["outputs"]) == ("fail", worst["seed"], worst["outputs"])


@pytest.mark.parametrize("arguments", [(), ("--set", "sim.fault=tail-dropped"), ("--tolerance", "all")])
def test_no_result_depends_on_blocks_or_threads(cli, write, monkeypatch, arguments):
    entries = [f"{{op: {op}, shape: [[70, 46], [3, 4300], [4300, 6]]}}" for op in ops.builtin_names()]
    entries += [
        f"{{op: {op}, name: first, shape: [[9, 50, 7], [4300, 3]], axis: [0, -2]}}" for op in ("cumsum", "softmax")
    ]
    path = write("c.yaml", "dtype: [float16, float32]\ncases:\n" + "".join(f"  - {each}\n" for each in entries))

    def results(block, jobs):
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", block)
        return [case | {"seconds": 0} for case in cli("run", path, "-j", jobs, "--json", "-", *arguments).json["cases"]]

    assert results(1 << 16, 1) == results(3000, 2)


def test_a_case_that_would_pass_zeros_warns_on_a_sound_kernel_too(cli, write):
    path = write("c.yaml", "{op: softmax, shape: [4, 1024], dtype: bfloat16, precision: {accumulate: bfloat16}}")
    assert cli("run", path, "--set", "sim.fault=zeros").code == 0
    outcome = cli("run", path, "--strict", "--set", "sim.accumulate=float32")
    assert outcome.code == 1
    assert "zeros in every output would pass" in " ".join(outcome.err.split())

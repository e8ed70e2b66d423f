"""Ways in which test harnesses have passed broken kernels."""

import platform
import sys

import numpy as np
import pytest

import opbench


def scan(x):
    return np.cumsum(x.astype(np.float32), -1).astype(x.dtype)


def scan_but(value):
    def kernel(x):
        y = scan(x)
        y[-1, -1] = value
        return y

    return kernel


def rejection(kernel, op="cumsum", shape=(4, 8), dtype="float32", **keys):
    with pytest.raises(AssertionError) as caught:
        opbench.check(op, kernel, shape=shape, dtype=dtype, **keys)
    return str(caught.value)


TOLERANCES = pytest.mark.parametrize("tolerance", [{}, {"rtol": 0.01, "atol": 0.01}, {"tolerance": "torch"}])


@TOLERANCES
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_the_comparer_sees_nan_and_inf(tolerance, value):
    assert "1 of 32 elements mismatch" in rejection(scan_but(value), **tolerance)


@TOLERANCES
def test_one_mismatch_among_many_fails(tolerance):
    assert "1 of 200000 elements mismatch" in rejection(scan_but(99), shape=[50_000, 4], **tolerance)


def test_shapes_are_not_broadcast():
    same_rows = {"x": {"dist": "constant", "value": 1}}
    assert "y has shape [1, 8]" in rejection(lambda x: scan(x)[:1], inputs=same_rows)


def test_rtol_scales_with_the_reference():
    keys = {"shape": [1], "dtype": "float32", "inputs": {"x": {"values": [1]}}, "rtol": 0.6, "atol": 0}
    # Scaled by the kernel's output, both verdicts would be the reverse.
    assert "FAIL" in rejection(lambda x: x * 2, **keys)
    assert opbench.check("cumsum", lambda x: x / 2, **keys).passed


def test_the_reference_is_not_computed_in_low_precision():
    keys = {"shape": [3], "inputs": {"x": {"values": [2**24, 1, -(2**24)]}}, "rtol": 0.1, "atol": 0.1}
    assert "y[2] = 0, expected 1" in rejection(scan, **keys)


def test_the_reference_shares_no_code_with_the_simulated_kernel(monkeypatch):
    from opbench.sim.arithmetic import Arithmetic

    sound = Arithmetic.scan
    monkeypatch.setattr(Arithmetic, "scan", lambda *args, **options: sound(*args, **options) * np.float32(1.01))
    assert "FAIL" in rejection("sim")


def test_the_reference_sees_rounded_inputs():
    inputs = {"x": {"values": [0.1]}}
    report = opbench.check("cumsum", scan, shape=[1], dtype="bfloat16", inputs=inputs, rtol=0, atol=0)
    assert report.cases[0].outputs[0].max_abs == 0


def test_a_kept_buffer_does_not_hold_the_last_answer():
    kept = []

    def writes_once(x):
        kept.append(kept[0] if kept else scan(x))
        return kept[0]

    def writes_always(x):
        kept[0][...] = scan(x)
        return kept[0]

    assert "run 2 of 2 fails" in rejection(writes_once, repeat=2)
    assert opbench.check("cumsum", writes_always, shape=[4, 8], dtype="float32", repeat=2).passed


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators may hand out fresh zeros")
@pytest.mark.parametrize(("arrays", "shape"), [("numpy", [4, 8]), ("numpy", [300, 400]), ("torch", [30, 400])])
def test_uninitialised_memory_does_not_hold_the_last_answer(arrays, shape):
    library = pytest.importorskip(arrays)
    seen = []

    def writes_nothing(x):
        y = library.empty_like(x)
        seen.append(bool(library.isnan(y).all()))
        return y

    opbench.check("cumsum", lambda x: x.cumsum(-1), shape=shape, dtype="float32", arrays=arrays)
    assert "FAIL" in rejection(writes_nothing, shape=shape, arrays=arrays)
    assert seen == [True]


def test_a_buffer_of_the_previous_case_does_not_pass_in_a_worker(cli, write):
    write("k.py", "kept = {}\ndef cumsum(x): return kept.setdefault(x.shape, x.cumsum(-1))")
    write("c.yaml", "op: cumsum\nshape: [4, 8]\ndtype: float32\ncases: [{name: first}, {name: same-inputs}]")
    cases = cli("run", "c.yaml", "--backend", "k.py", "--json", "-").json["cases"]
    assert [case["status"] for case in cases] == ["pass", "fail"]


def test_a_stale_file_does_not_pass(cli, write, tmp_path):
    write("c.yaml", "op: cumsum\nshape: [1]\ndtype: float32\ninputs: {x: {values: [3]}}")
    write("output/y.bin", "").write_bytes(np.float32(3).tobytes())
    # It writes its output on the first run only.
    write("once.py", "import os, shutil\nos.remove(__file__ + '.go')\nshutil.copy('input/input_x.bin', 'output/y.bin')")
    write("main.py", "import os\nif os.path.exists(os.path.dirname(__file__) + '/once.py.go'): import once")
    write("once.py.go", "")
    outcome = cli("run", "c.yaml", "--backend", f"exec:'{sys.executable}' main.py", "--repeat", "2", "--json", "-")
    assert not (tmp_path / "once.py.go").exists()
    assert outcome.code == 1 and "did not write output/y.bin" in outcome.json["cases"][0]["message"]


def test_changing_the_inputs_does_not_change_the_reference():
    def zeroes_its_input(x):
        x[...] = 0
        return x

    assert "32 of 32 elements mismatch" in rejection(zeroes_its_input, may_overwrite=["x"])


def test_a_result_is_not_compared_with_itself():
    assert "28 of 32 elements mismatch" in rejection(lambda x: x)


def test_a_formula_that_works_in_place_changes_nobodys_input():
    @opbench.operator(inputs={"x": "..."}, outputs={"y": "..."})
    def doubled(x):
        x *= 2
        return x

    assert opbench.check(doubled, lambda x: x + x, shape=[9], dtype="float32", rtol=0, atol=0).passed
    assert "FAIL" in rejection(lambda x: x, doubled, rtol=0, atol=0)


def test_an_output_of_nan_is_not_one_that_zeros_would_pass(cli, write):
    path = write("c.yaml", "{op: softmax, shape: [2, 8], dtype: float32, inputs: {x: {dist: constant, value: .inf}}}")
    assert cli("run", path, "--set", "sim.fault=zeros").code == 1
    (case,) = cli("run", path, "--json", "-").json["cases"]
    assert (case["status"], case["warnings"]) == ("pass", [])


def test_a_tolerance_above_the_signal_is_pointed_out():
    with pytest.warns(UserWarning, match="zeros in every output would pass"):
        opbench.check("softmax", lambda x: x * 0, shape=[2, 4096], dtype="float32", rtol=0.01, atol=0.01)
    assert "FAIL" in rejection(lambda x: x * 0, "softmax", [2, 4096])


def test_seeds_find_what_a_pinned_seed_hides():
    signs = []

    def right_half_the_time(x):
        signs.append(x.flat[0] > 0)
        return scan(x) + np.float32(signs[-1] != signs[0])

    assert opbench.check("cumsum", right_half_the_time, shape=[4, 8], dtype="float32").passed
    assert "of 16 seeds pass" in rejection(right_half_the_time, seeds=16)


def test_a_declined_seed_hides_no_other_seeds_verdict():
    def every_other_call(scale):
        calls = []

        def kernel(x):
            calls.append(x)
            if len(calls) % 2 == 0:
                raise NotImplementedError("out of range")
            return scan(x) * np.float32(scale)

        return kernel

    assert "0 of 2 seeds pass" in rejection(every_other_call(2), seeds=4)
    with pytest.warns(UserWarning, match="2 of 4 seeds were skipped: out of range"):
        assert opbench.check("cumsum", every_other_call(1), shape=[4, 8], dtype="float32", seeds=4).passed

"""Explicit tolerances, NaN, Inf and overflow, and the figures of a result."""

import re

import numpy as np
import pytest

from opbench.cases.inputs import make_problem
from opbench.judge.standards import STANDARDS
from opbench.judge.verdicts import judge
from tests.judging import INF, NAN, NUMPY, among, result, stored, verdict
from tests.support import DTYPES, as_float64, one_case

LARGEST = 65504
OWN = [{"rtol": 1e-3, "atol": 1e-3}, {"tolerance": "auto"}]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_limit_is_inclusive_and_scales_with_the_expected_value(sign):
    def passes(actual):
        return result(sign * actual, sign * 8, "float32", rtol=0.25, atol=1).passed

    assert [passes(actual) for actual in (5 - 2**-20, 5, 11, 11 + 2**-20)] == [False, True, True, False]


def test_errors_are_against_the_unrounded_value():
    assert result(2048, 2048, rtol=0, atol=0).used == 0
    found = result(2048, 2048.5, rtol=0, atol=0)
    assert (found.passed, found.max_abs, found.max_ulp, found.used) == (False, 0.5, 0.25, INF)


@pytest.mark.parametrize("tolerance", OWN)
@pytest.mark.parametrize(("ratio", "allowed"), [(0, 0), (0.005, 0), (0.07, 7), (0.29, 29), (0.575, 57)])
def test_mismatch_ratio_is_the_share_that_may_fail(tolerance, ratio, allowed):
    for wrong in (allowed, allowed + 1):
        found = result(among(100, [2] * wrong), 1, mismatch_ratio=ratio, **tolerance)
        assert (found.mismatches, found.passed) == (wrong, wrong == allowed)


def test_a_nan_that_hides_in_the_mismatch_ratio_is_warned_of():
    found = verdict(among(10, [NAN]), 1, rtol=0, atol=0, mismatch_ratio=0.1)
    assert found.passed
    assert any("1 unmatched NaN or Inf" in warning for warning in found.warnings)


@pytest.mark.parametrize("tolerance", [*OWN, {"rtol": 1e30, "atol": 1}])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_matches_only_nan_and_inf_only_the_same_inf(tolerance, dtype):
    values = (NAN, INF, -INF, 0)
    for first, actual in enumerate(values):
        for second, expected in enumerate(values):
            found = result([1, actual], [1, expected], dtype, **tolerance)
            assert (found.passed, found.mismatches) == (first == second, first != second), (actual, expected)


@pytest.mark.parametrize("tolerance", OWN)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("expected", "overflow", "passing"),
    [
        (70000, "inf", {INF}),
        (70000, "saturate", {LARGEST}),
        (INF, "saturate", {LARGEST}),
        (65000, "inf", set()),
        (65519.999, "inf", {INF, LARGEST}),
        (65520.001, "inf", {INF, LARGEST}),
        (65519.999, "saturate", {LARGEST}),
    ],
)
def test_overflow(tolerance, sign, expected, overflow, passing):
    # float16 overflows from 65520.
    for actual in (LARGEST, INF, -INF, NAN):
        found = result(sign * actual, sign * expected, precision={"overflow": overflow}, **tolerance)
        assert found.passed == (actual in passing), actual


def test_a_tolerance_that_does_not_straddle_the_threshold_admits_one_side():
    assert not result(INF, 65510, rtol=0, atol=9).passed
    assert result(INF, 65510, rtol=0, atol=10).passed
    assert not result(LARGEST, 65530, rtol=0, atol=9).passed
    assert result(INF, 65530, rtol=0, atol=0).passed


def test_warnings_of_cases_that_prove_little():
    assert not verdict([1, 2], [1, 2], rtol=0, atol=1.9).warnings
    (warning,) = verdict([1, 2], [1, 2], rtol=0, atol=2).warnings
    assert "zeros" in warning
    (warning,) = verdict([1, INF], [1, 70000], rtol=0, atol=0).warnings
    assert "NaN or Inf although every input is finite" in warning
    assert not verdict([1, INF], [1, INF], rtol=0, atol=0).warnings


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(5))
def test_the_suggested_tolerances_pass_and_are_nearly_the_smallest(dtype, seed):
    draw = np.random.default_rng(seed)
    expected = draw.normal(size=30) * 10.0 ** draw.integers(-3, 3, 30)
    actual = (expected * draw.normal(1, 0.03, 30)).astype(NUMPY[dtype]).astype(np.float64)
    note = result(actual, expected, dtype, rtol=1e-3, atol=1e-6).note
    (rtol, wider_atol), (wider_rtol, atol) = (map(float, pair) for pair in re.findall(r"rtol=(\S+) atol=([^,]+)", note))
    for factor in (1, 0.9):
        assert result(actual, expected, dtype, rtol=rtol, atol=wider_atol * factor).passed == (factor == 1)
        assert result(actual, expected, dtype, rtol=wider_rtol * factor, atol=atol).passed == (factor == 1)


def test_no_suggestion_is_made_that_cannot_work():
    assert result([1, 1], [0, 1], rtol=0, atol=0.5).note == "would pass with rtol=0 atol=1.1"
    assert "would pass" not in result([NAN, 2], 1, rtol=0, atol=0).note
    assert result(1, 1, rtol=0, atol=0).note == ""


@pytest.mark.parametrize("block", [None, 256])
@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize(
    ("dtype", "bits", "least"), [("float16", 10, -14), ("bfloat16", 7, -126), ("float32", 23, -126)]
)
def test_figures_equal_a_direct_computation(dtype, bits, least, axis, block, monkeypatch):
    if block:
        monkeypatch.setattr("opbench.arrays.blocks.BLOCK_ELEMENTS", block)
    case = one_case("cumsum", [7, 9, 33], dtype, axis=axis, rtol=0.01, atol=0.002)
    problem = make_problem(case)
    expected = np.cumsum(as_float64(problem.inputs["x"]), axis)
    noise = np.random.default_rng(1).normal(0, 0.01, expected.shape)
    actual = (expected + noise).astype(NUMPY[dtype]).astype(np.float64)
    (found,) = judge(problem, {"y": stored(actual, dtype)}, case.tolerances).outputs

    error, size = np.abs(actual - expected), np.abs(expected)
    share = error / (0.002 + 0.01 * size)
    spacing = 2.0 ** (np.floor(np.log2(np.maximum(size, 2.0**least))) - bits)
    assert (found.size, found.mismatches) == (error.size, np.count_nonzero(share > 1))
    assert found.worst_index == np.unravel_index(share.argmax(), share.shape)
    direct = [error.max(), (error[size > 0] / size[size > 0]).max(), (error / spacing).max(), np.mean(error**2) ** 0.5]
    assert [found.max_abs, found.max_rel, found.max_ulp, found.rmse] == pytest.approx(direct, rel=1e-8)
    assert [found.used, *(each.used for each in found.worst)] == pytest.approx(
        [share.max(), *np.sort(share, None)[::-1][: len(found.worst)]], rel=1e-8
    )
    assert all(each.actual == actual[each.index] for each in found.worst)


def test_figures_at_zero_and_beside_matching_nan():
    found = result([NAN, 2**-23, 3, INF], [NAN, 0, 2, INF], rtol=1, atol=1)
    assert (found.max_abs, found.max_rel, found.max_ulp, found.worst_index) == (1, 0.5, 512, (2,))
    assert result(2**-23, 0, rtol=0, atol=1).max_ulp == 2


@pytest.mark.parametrize(("own", "code"), [("{}", 0), ("{rtol: 0, atol: 0}", 1), ("{tolerance: exact}", 1)])
def test_tolerance_all_gates_on_the_cases_own_and_shows_each_standard(cli, write, own, code):
    write("t.yaml", f"op: cumsum\nshape: [2, 4096]\ndtype: float32\noutputs: {{y: {own}, last_row: false}}")
    outcome = cli("run", "t.yaml", "--tolerance", "all", "--json", "-")
    assert outcome.code == code
    shown = outcome.json["cases"][0]["outputs"][0]["standards"]
    assert shown == {name: cli("run", "t.yaml", "--tolerance", name).code == 0 for name in STANDARDS}
    assert len(shown) == 14
    assert set(shown.values()) == {True, False}

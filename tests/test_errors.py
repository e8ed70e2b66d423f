import pytest

from opbench.errors import nearest

WORDS = ["float16", "bfloat16", "float32", "tags", "shape", "seed", "epsilon", "torch", "x", "y", "cumsum", "N"]


@pytest.mark.parametrize("typed", ["int32", "axis", "z", "speedup", "cumprod", "shift", "flag", ""])
def test_a_far_name_gets_no_hint(typed):
    assert nearest(typed, [word for word in WORDS if typed or len(word) > 1]) is None


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("flaot32", "float32"), ("Tag", "tags"), ("eps", "epsilon"), ("pytorch", "torch"), ("yy", "y"), ("n", "N")],
)
def test_a_slip_gets_its_hint(typed, meant):
    assert nearest(typed, WORDS) == meant

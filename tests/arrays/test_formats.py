import numpy as np
import pytest

from opbench.arrays.formats import BFLOAT16, FLOAT16, FLOAT32, round_to, store, ulp, widen
from tests import scalar
from tests.support import as_float64

SHORT = pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16], ids=lambda fmt: fmt.name)
CARRIERS = pytest.mark.parametrize("carrier", [np.float32, np.float64])


def every_value(fmt):
    return np.arange(1 << 16, dtype=np.uint16).view(fmt.storage)


def ladder(fmt):
    """The non-negative finite values in order, then the power of two that the next one would be."""
    with np.errstate(invalid="ignore"):
        values = as_float64(every_value(fmt))[: 1 << 15]
    return np.append(values[np.isfinite(values)], 2.0 ** (fmt.max_exponent + 1))


def bits(stored):
    return stored.view(np.uint16).astype(np.int64)


@SHORT
@CARRIERS
@pytest.mark.parametrize("truncate", [False, True])
def test_every_value_widens_exactly_and_stores_back(fmt, carrier, truncate):
    stored = every_value(fmt)
    with np.errstate(invalid="ignore"):
        wide = widen(stored, carrier)
        np.testing.assert_array_equal(wide, as_float64(stored))
    numbers = ~np.isnan(wide)
    np.testing.assert_array_equal(bits(store(wide, fmt, truncate=truncate))[numbers], bits(stored)[numbers])
    assert np.isnan(widen(store(wide[~numbers], fmt, truncate=truncate))).all()
    finite = stored[np.isfinite(wide)]
    np.testing.assert_array_equal(bits(store(widen(finite, carrier), fmt)), bits(finite))


@SHORT
@CARRIERS
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("overflowing", [False, True])
def test_every_tie_goes_to_even_and_its_neighbours_to_their_side(fmt, carrier, sign, overflowing):
    steps = ladder(fmt) if overflowing else ladder(fmt)[:-1]
    ties = ((steps[:-1] + steps[1:]) / 2).astype(carrier)
    lower = np.arange(len(ties)) + (0x8000 if sign < 0 else 0)
    for values, nearest in (
        (ties, lower + lower % 2),
        (np.nextafter(ties, carrier(0)), lower),
        (np.nextafter(ties, carrier(np.inf)), lower + 1),
    ):
        signed = values * carrier(sign)
        np.testing.assert_array_equal(bits(store(signed, fmt)), nearest)
        np.testing.assert_array_equal(round_to(signed, fmt), as_float64(nearest.astype(np.uint16).view(fmt.storage)))
        np.testing.assert_array_equal(bits(store(signed, fmt, truncate=True)), lower)


@pytest.mark.parametrize("fmt", [FLOAT16, BFLOAT16, FLOAT32], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("rounding", ["nearest", "truncate"])
def test_float64_rounds_once_as_exact_arithmetic_does(fmt, rounding):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(3000) * 2.0 ** rng.integers(-fmt.max_exponent - 30, fmt.max_exponent + 4, 3000)
    expected = [scalar.round_to(value, fmt.name, rounding) for value in values.tolist()]
    np.testing.assert_array_equal(round_to(values, fmt, truncate=rounding == "truncate"), expected)


def test_saturation_clamps_infinities_and_zeroes_nan():
    values = np.array([1e6, -np.inf, np.nan, 1.5], np.float32)
    assert store(values, FLOAT16, saturate=True).tolist() == [65504, -65504, 0, 1.5]


@SHORT
def test_ulp_is_the_distance_to_the_next_value(fmt):
    steps = ladder(fmt)
    np.testing.assert_array_equal(ulp(steps[:-1], fmt), np.diff(steps))


def test_published_casts(vectors):
    for case in vectors("cast_doc")["cases"]:
        fmt, source = {"float16": FLOAT16, "bfloat16": BFLOAT16}[case["to"]], np.float32(case["src"])
        assert round_to(source, fmt) == case["out"]["RINT"]
        assert round_to(source, fmt, truncate=True) == case["out"]["TRUNC"]

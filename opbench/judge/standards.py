"""Published pass/fail rules. docs/standards.md gives each one's source and the reading taken."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opbench.arrays.formats import BFLOAT16, FLOAT16, FLOAT64, Array, Format, round_to
from opbench.judge.rules import Auto, Close, Fixed, Rule, Tolerance, Totals
from opbench.judge.sample import Sample, same_special

_PRE_CHECK = "a pre-check: the baseline is the formula in the compute dtype"


def _by_dtype(fmt: Format, float16: float, bfloat16: float, wider: float) -> float:
    return {FLOAT16: float16, BFLOAT16: bfloat16}.get(fmt, wider)


def _below(limit: Any) -> Any:
    """Turns "at most" into "less than"."""
    return np.nextafter(limit, 0)


def _equal_infinities(sample: Sample) -> Array:
    return sample.agree & ~np.isnan(sample.actual)


def _relative(sample: Sample) -> Array:
    return sample.difference / (sample.magnitude + 1e-7)


def _ordinary(sample: Sample) -> Array:
    return np.ones(sample.actual.shape, bool) if sample.special is None else ~sample.special


def _special_objection(totals: Totals) -> list[str]:
    return [f"{totals['special_mismatches']:.0f} unmatched NaN or Inf"] if totals.get("special_mismatches") else []


@dataclass(frozen=True, kw_only=True)
class AllClose(Close):
    """Against the golden rounded to the output dtype. NaN never passes."""

    rtol_scales_actual: bool = False
    admits_infinity: bool = True

    def error(self, sample: Sample) -> Array:
        return np.abs(sample.actual - sample.rounded)

    def allowed(self, sample: Sample) -> Any:
        return self.atol + self.rtol * np.abs(sample.actual if self.rtol_scales_actual else sample.rounded)

    def accepts_special(self, sample: Sample) -> Any:
        return _equal_infinities(sample) & self.admits_infinity


@dataclass(frozen=True, kw_only=True)
class Exact(Rule):
    def error(self, sample: Sample) -> Array:
        return np.abs(sample.actual - round_to(sample.expected, sample.format, truncate=sample.precision.truncates))

    def allowed(self, sample: Sample) -> Any:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class CannMixed(Close):
    cap: float

    def numbers(self) -> dict[str, Any]:
        return {**super().numbers(), "cap": self.cap}

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        return {"max_finite": sample.difference.max(where=_ordinary(sample), initial=0.0)}

    def objections(self, totals: Totals) -> list[str]:
        worst = totals["max_finite"]
        over = [f"an error of {worst:.3g} is over the cap {self.cap:g}"] if worst > self.cap else []
        return over + _special_objection(totals)


@dataclass(frozen=True, kw_only=True)
class CannMere(Rule):
    threshold: float

    def numbers(self) -> dict[str, Any]:
        return {"mere": self.threshold, "mare": 10 * self.threshold}

    def allowed(self, sample: Sample) -> Any:
        return _below(10 * self.threshold * (sample.magnitude + 1e-7))

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        ordinary = _ordinary(sample)
        return {"relative": _relative(sample).sum(where=ordinary), "ordinary": np.count_nonzero(ordinary)}

    def objections(self, totals: Totals) -> list[str]:
        mere = totals["relative"] / max(totals["ordinary"], 1)
        if mere < self.threshold:
            return []
        return [f"the mean relative error {mere:.3g} is not below {self.threshold:.3g}"]


@dataclass(frozen=True, kw_only=True)
class DoubleThousandth(Rule):
    def numbers(self) -> dict[str, Any]:
        return {"rtol": 1e-3, **super().numbers()}

    def allowed(self, sample: Sample) -> Any:
        return _below(1e-3 * (sample.magnitude + (2.0**-8 if sample.format == BFLOAT16 else 2.0**-52)))

    def passes(self, totals: Totals) -> bool:
        return totals["mismatches"] / totals["size"] < self.ratio


@dataclass(frozen=True, kw_only=True)
class MsOpSt(Rule):
    threshold: float = 0.01

    def numbers(self) -> dict[str, Any]:
        return {"threshold": self.threshold, **super().numbers()}

    def _scale(self, sample: Sample) -> Array:
        return np.fmax(np.abs(sample.actual), sample.magnitude).clip(2.0**-14 / self.threshold, None) + 1e-9

    def allowed(self, sample: Sample) -> Any:
        return np.maximum(_below(self.threshold), self.threshold * self._scale(sample))

    def accepts_special(self, sample: Sample) -> Any:
        return True

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        return {} if failed is None else {"max_error": (sample.difference / self._scale(sample))[failed].max()}

    def objections(self, totals: Totals) -> list[str]:
        worst = totals.get("max_error", 0.0)
        return [f"a relative error of {worst:.3g} reaches 0.1"] if worst >= 0.1 else []


def baseline_totals(sample: Sample) -> Totals:
    """The figures that the dual-benchmark rules take from the kernel and from the baseline alike."""
    ordinary = _ordinary(sample)
    large = ordinary & (sample.magnitude >= _small_value(sample.format))
    relative, errors = _relative(sample)[large], sample.difference[large]
    return {
        "max_finite": sample.difference.max(where=ordinary, initial=0.0),
        "max_relative": relative.max(initial=0.0),
        "relative": relative.sum(),
        "large_squares": np.square(errors).sum(),
        "large": errors.size,
        "small_errors": np.count_nonzero(ordinary & ~large & (sample.difference > _small_error(sample.format))),
    }


def _small_value(fmt: Format) -> float:
    return _by_dtype(fmt, 2.0**-11, 2.0**-8, 2.0**-14)


def _small_error(fmt: Format) -> float:
    return _by_dtype(fmt, 2.0**-16, 2.0**-16, 2.0**-30)


@dataclass(frozen=True, kw_only=True)
class Flash(Rule):
    baseline_error: float

    def numbers(self) -> dict[str, Any]:
        return {"factor": 2, "pre_check": True}

    def allowed(self, sample: Sample) -> Any:
        return 2 * self.baseline_error

    def accepts_special(self, sample: Sample) -> Any:
        return _equal_infinities(sample)

    def note(self, totals: Totals) -> str:
        return _PRE_CHECK


@dataclass(frozen=True, kw_only=True)
class CannLevel(Rule):
    """Limits on the ratios of MARE, MERE and RMSE to the baseline's, and on errors among small values."""

    limits: tuple[float, float, float]
    baseline: Totals
    format: Format

    def numbers(self) -> dict[str, Any]:
        return {
            **dict(zip(("mare_ratio", "mere_ratio", "rmse_ratio"), self.limits, strict=True)),
            "pre_check": True,
        }

    def allowed(self, sample: Sample) -> Any:
        floor = _small_value(self.format)
        large = self.limits[0] * max(self.baseline["max_relative"], floor) * (sample.magnitude + 1e-7)
        return np.where(sample.magnitude >= floor, large, _small_error(self.format))

    def accepts_special(self, sample: Sample) -> Any:
        assert sample.baseline is not None
        return sample.agree | same_special(sample.actual, sample.baseline)

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        return baseline_totals(sample)

    def objections(self, totals: Totals) -> list[str]:
        def metrics(of: Totals) -> tuple[float, float, float]:
            count = max(of["large"], 1)
            return of["max_relative"], of["relative"] / count, math.sqrt(of["large_squares"] / count)

        floor = _small_value(self.format)
        ratios = [own / max(base, floor) for own, base in zip(metrics(totals), metrics(self.baseline), strict=True)]
        ratios.append(totals["small_errors"] / max(self.baseline["small_errors"], 1))
        named = zip(("MARE", "MERE", "RMSE", "small-value"), ratios, (*self.limits, 2), strict=True)
        over = [f"the {name} ratio {ratio:.3g} is over {limit:g}" for name, ratio, limit in named if ratio > limit]
        return over + _special_objection(totals)

    def passes(self, totals: Totals) -> bool:
        return not self.objections(totals)

    def note(self, totals: Totals) -> str:
        return "; ".join([*self.objections(totals), _PRE_CHECK])


def _torch_rtol(fmt: Format) -> float:
    return 1e-7 if fmt == FLOAT64 else _by_dtype(fmt, 1e-3, 1.6e-2, 1.3e-6)


def _kernelbench(fmt: Format) -> Rule:
    limit = _by_dtype(fmt, 1e-2, 1e-2, 1e-4)
    return AllClose(rtol=limit, atol=limit, rtol_scales_actual=True)


# Each takes the output's dtype and the length of its reduction.
PLAIN_STANDARDS: dict[str, Callable[[Format, int], Rule]] = {
    "torch": lambda fmt, length: AllClose(rtol=_torch_rtol(fmt), atol=1e-7 if fmt == FLOAT64 else 1e-5),
    "ck": lambda fmt, length: AllClose(
        rtol=_by_dtype(fmt, 1e-3, 1e-3, 1e-5), atol=_by_dtype(fmt, 1e-3, 1e-3, 3e-6), admits_infinity=False
    ),
    "flaggems": lambda fmt, length: AllClose(rtol=_torch_rtol(fmt), atol=1e-4 * length),
    "kernelbench": lambda fmt, length: _kernelbench(fmt),
    "cann-mixed": lambda fmt, length: CannMixed(
        rtol=_by_dtype(fmt, 2.0**-9, 2.0**-6, 2.0**-10),
        atol=_by_dtype(fmt, 2.0**-9, 2.0**-6, 2.0**-16),
        cap=_by_dtype(fmt, 0.1, 1, 0.01),
        ratio=0.01,
    ),
    "cann-mere": lambda fmt, length: CannMere(threshold=_by_dtype(fmt, 2.0**-10, 2.0**-7, 2.0**-13)),
    "double-thousandth": lambda fmt, length: DoubleThousandth(ratio=1e-3),
    "msopst": lambda fmt, length: MsOpSt(ratio=0.05),
    "exact": lambda fmt, length: Exact(),
}
# Each takes the output's dtype and the baseline's totals.
BASELINE_STANDARDS: dict[str, Callable[[Format, Totals], Rule]] = {
    "flash-2x": lambda fmt, baseline: Flash(baseline_error=baseline["max_finite"]),
    "cann-l0": lambda fmt, baseline: CannLevel(limits=(10, 2, 2), baseline=baseline, format=fmt),
    "cann-l1": lambda fmt, baseline: CannLevel(limits=(5, 1.5, 1.5), baseline=baseline, format=fmt),
    "cann-l2": lambda fmt, baseline: CannLevel(limits=(2, 1.2, 1.2), baseline=baseline, format=fmt),
}
STANDARDS = (*PLAIN_STANDARDS, *BASELINE_STANDARDS)
TOLERANCE_NAMES = ("auto", *STANDARDS)


def rule_for(tolerance: Tolerance, fmt: Format, reduce_length: int = 1, baseline: Totals | None = None) -> Rule:
    if tolerance.name == "auto":
        return Auto(ratio=tolerance.mismatch_ratio)
    if tolerance.name == "fixed":
        return Fixed(rtol=tolerance.rtol, atol=tolerance.atol, ratio=tolerance.mismatch_ratio)
    if tolerance.name in PLAIN_STANDARDS:
        return PLAIN_STANDARDS[tolerance.name](fmt, reduce_length)
    assert baseline is not None
    return BASELINE_STANDARDS[tolerance.name](fmt, baseline)

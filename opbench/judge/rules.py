"""How a tolerance judges elements: the interface, `auto`, and a plain rtol and atol."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from opbench.arrays.formats import Array, ulp
from opbench.judge.sample import Sample

# Figures that add up over blocks, except those named max_*, which take the largest.
Totals = dict[str, Any]


@dataclass(frozen=True)
class Tolerance:
    """A tolerance as a user states it. Explicit rtol and atol have the name "fixed"."""

    name: str = "auto"
    rtol: float = 0.0
    atol: float = 0.0
    mismatch_ratio: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An element fails when its error exceeds what is allowed; `ratio` of them may."""

    ratio: float = 0.0
    # Whether an Inf passes where a value within the allowance would overflow.
    admits_overflow: ClassVar[bool] = False

    def numbers(self) -> dict[str, Any]:
        """What the report shows beside the tolerance's name."""
        return {"mismatch_ratio": self.ratio} if self.ratio else {}

    def allowed(self, sample: Sample) -> Any:
        raise NotImplementedError

    def error(self, sample: Sample) -> Array:
        return sample.difference

    def reach(self, sample: Sample, allowed: Any) -> Any:
        """How far from the expected value a result may be before its final cast."""
        return allowed

    def accepts_special(self, sample: Sample) -> Any:
        """Which of the elements with a NaN or an Inf pass."""
        return sample.agree

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        """Further figures that `objections` or `note` needs from a block."""
        return {}

    def objections(self, totals: Totals) -> list[str]:
        """The criteria that the whole output misses, beyond its share of mismatches."""
        return []

    def passes(self, totals: Totals) -> bool:
        return totals["mismatches"] / totals["size"] <= self.ratio and not self.objections(totals)

    def note(self, totals: Totals) -> str:
        return "; ".join(self.objections(totals))


@dataclass(frozen=True, kw_only=True)
class Auto(Rule):
    admits_overflow = True

    def allowed(self, sample: Sample) -> Any:
        allowed = ulp(sample.magnitude + sample.bound, sample.format, 1.0 if sample.precision.truncates else 0.5)
        allowed += sample.bound
        return allowed

    def reach(self, sample: Sample, allowed: Any) -> Any:
        return sample.bound

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        if np.max(sample.bound) < np.inf:
            return {}
        return {"unbounded": np.count_nonzero(np.isinf(np.broadcast_to(sample.bound, sample.actual.shape)))}


@dataclass(frozen=True, kw_only=True)
class Close(Rule):
    """abs(actual - expected) <= atol + rtol * abs(expected)."""

    rtol: float
    atol: float

    def numbers(self) -> dict[str, Any]:
        return {"rtol": self.rtol, "atol": self.atol, **super().numbers()}

    def allowed(self, sample: Sample) -> Any:
        allowed = sample.magnitude * self.rtol
        allowed += self.atol
        return allowed


@dataclass(frozen=True, kw_only=True)
class Fixed(Close):
    """A user's own rtol and atol. A failure says what would pass."""

    admits_overflow = True

    def totals(self, sample: Sample, failed: Array | None) -> Totals:
        if failed is None:
            return {}
        error, magnitude = sample.difference[failed], sample.magnitude[failed]
        return {
            "max_atol": (error - self.rtol * magnitude).max(),
            "max_rtol": ((error - self.atol) / magnitude).max(),
        }

    def note(self, totals: Totals) -> str:
        if self.passes(totals):
            return ""
        if not totals["max_atol"] < np.inf:
            return "no rtol or atol admits a NaN or an Inf"
        choices = [f"rtol={self.rtol:.15g} atol={round_up(totals['max_atol']):g}"]
        if totals["max_rtol"] < np.inf:
            choices.append(f"rtol={round_up(totals['max_rtol']):g} atol={self.atol:.15g}")
        return "would pass with " + ", or ".join(choices)


def round_up(value: float) -> float:
    """To two significant digits, and a little above `value`."""
    if value <= 0:
        return 0.0
    digits, exponent = f"{value:.12e}".split("e")
    return float(f"{int(float(digits) * 10 + 1e-9) + 1}e{int(exponent) - 1}")

"""Judging one block under a rule, and adding blocks up to an output's result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opbench.arrays.formats import Array, Format, binade, round_to
from opbench.judge.results import Element, OutputResult
from opbench.judge.rules import Rule, Totals
from opbench.judge.sample import Sample

WORST_SHOWN = 5
# Dot products are the fastest sum of squares, and at this length BLAS starts no threads of its own.
_DOT_LENGTH = 4096


@dataclass(frozen=True)
class Marks:
    """Each element's error as a share of what it is allowed. Above 1 it fails."""

    share: Array
    allowed: Any
    peak_place: int
    # Infinities that pass because a value within the allowance would overflow.
    overflowed: Array | None

    @property
    def peak(self) -> float:
        return float(self.share.flat[self.peak_place])


def mark(sample: Sample, rule: Rule) -> Marks:
    error, allowed = rule.error(sample), rule.allowed(sample)
    share, overflowed = error / allowed, None
    if sample.special is not None:
        accepted = rule.accepts_special(sample)
        if rule.admits_overflow:
            overflowed = sample.may_overflow(rule.reach(sample, allowed))
            accepted = accepted | overflowed
        share = np.where(sample.special, np.where(accepted, 0.0, np.inf), share)
    place = int(share.argmax())
    if np.isnan(share.flat[place]):
        share = np.where(np.isnan(share), np.where(error == 0, 0.0, np.inf), share)
        place = int(share.argmax())
    return Marks(share, allowed, place, overflowed)


def merge_totals(into: Totals, more: Totals) -> None:
    for key, value in more.items():
        known = into.get(key, 0.0)
        into[key] = max(known, float(value)) if key.startswith("max_") else known + float(value)


@dataclass
class Tally:
    """Places are flat. Among equal errors the lowest place wins, so no result depends on the blocks."""

    totals: Totals = field(default_factory=dict)
    used: float = -1.0
    place: int = 0
    # Failing elements as (-share, place, actual, expected, allowed), worst first.
    worst: list[tuple[float, int, float, float, float]] = field(default_factory=list)

    def merge(self, other: "Tally") -> None:
        merge_totals(self.totals, other.totals)
        if (other.used, -other.place) > (self.used, -self.place):
            self.used, self.place = other.used, other.place
        self.worst = sorted(self.worst + other.worst)[:WORST_SHOWN]


def tally(sample: Sample, rule: Rule, marks: Marks, locate: Callable[[int], int]) -> Tally:
    """`locate` turns a flat place in the block into one in the whole output."""
    failed = marks.share > 1 if marks.peak > 1 else None
    totals: Totals = {
        "size": sample.actual.size,
        "mismatches": 0 if failed is None else np.count_nonzero(failed),
        "signal": _signal(sample, rule, marks.allowed),
        **_metrics(sample, marks.overflowed),
        **rule.totals(sample, failed),
    }
    if sample.special is not None:
        totals["special_expected"] = np.count_nonzero(~np.isfinite(round_to(sample.expected, sample.format)))
        totals["special_mismatches"] = np.count_nonzero(sample.special & (marks.share > 1))
        excused = sample.agree if marks.overflowed is None else sample.agree | marks.overflowed
        totals["special_unmatched"] = np.count_nonzero(sample.special & ~excused)
    result = Tally({key: float(value) for key, value in totals.items()}, marks.peak, locate(marks.peak_place))
    if failed is not None:
        result.worst = _worst(sample, marks, np.flatnonzero(failed), locate)
    return result


def _signal(sample: Sample, rule: Rule, allowed: Any) -> Any:
    """How many elements an output of zeros would fail. Where none may fail, finding one is enough."""
    place = sample.largest_place
    if (
        not rule.ratio
        and np.shape(allowed) == sample.actual.shape
        and sample.magnitude.flat[place] > allowed.flat[place]
    ):
        return 1
    return np.count_nonzero(sample.magnitude > allowed)


def _metrics(sample: Sample, overflowed: Array | None) -> Totals:
    difference, max_abs = sample.difference, sample.max_abs
    if overflowed is not None:
        difference = np.where(overflowed, 0.0, difference)
        max_abs = float(difference.max())
    scratch = binade(sample.magnitude, sample.format)
    max_ulp = np.divide(difference, scratch, out=scratch).max() * 2.0**sample.format.mantissa_bits
    max_rel = np.divide(difference, sample.magnitude, out=scratch).max()
    if not max_rel < np.inf:
        # An error against an expected 0 has no relative size.
        max_rel = scratch.max(where=(sample.magnitude > 0) | np.isinf(difference), initial=0.0)
    return {"max_abs": max_abs, "max_rel": max_rel, "max_ulp": max_ulp, "squares": _sum_of_squares(difference)}


def _sum_of_squares(values: Array) -> float:
    flat = values.ravel("K")
    whole = flat.size - flat.size % _DOT_LENGTH
    rows, rest = flat[:whole].reshape(-1, 1, _DOT_LENGTH), flat[whole:]
    return float((rows @ rows.swapaxes(1, 2)).sum() + rest @ rest)


def _worst(sample: Sample, marks: Marks, places: Array, locate: Callable[[int], int]) -> list[Any]:
    shares = marks.share.reshape(-1)[places]
    if len(places) > WORST_SHOWN:
        among = shares >= np.partition(shares, -WORST_SHOWN)[-WORST_SHOWN]
        places, shares = places[among], shares[among]
    allowed = np.broadcast_to(marks.allowed, marks.share.shape)
    return [
        (
            -float(marks.share.flat[at]),
            locate(at),
            *(float(x.flat[at]) for x in (sample.actual, sample.expected, allowed)),
        )
        for at in places[np.argsort(-shares, kind="stable")[:WORST_SHOWN]].tolist()
    ]


def _steady(value: float) -> float:
    """Without the last digits, which depend on the order in which blocks were added."""
    rounded = float(f"{value:.9g}")
    return value if rounded == 1 < value else rounded


def output_result(
    name: str,
    fmt: Format,
    tolerance_name: str,
    rule: Rule,
    whole: Tally,
    unravel: Callable[[int], tuple[int, ...]],
    standards: dict[str, bool] | None = None,
) -> OutputResult:
    totals = whole.totals
    return OutputResult(
        name=name,
        dtype=fmt.name,
        passed=rule.passes(totals),
        tolerance={"name": tolerance_name, **rule.numbers()},
        size=int(totals["size"]),
        mismatches=int(totals["mismatches"]),
        max_abs=totals["max_abs"],
        max_rel=totals["max_rel"],
        max_ulp=totals["max_ulp"],
        rmse=_steady(math.sqrt(totals["squares"] / totals["size"])),
        used=_steady(whole.used),
        worst_index=unravel(whole.place),
        worst=tuple(
            Element(unravel(place), actual, expected, _steady(allowed), _steady(-share))
            for share, place, actual, expected, allowed in whole.worst
        ),
        note=rule.note(totals),
        standards=standards,
    )


def zeros_would_pass(rule: Rule, totals: Totals) -> bool:
    return not totals.get("special_expected") and totals["signal"] / totals["size"] <= rule.ratio


def leak_warning(result: OutputResult, totals: Totals) -> list[str]:
    """For a rule that lets a wrong NaN or Inf through."""
    count = int(totals.get("special_unmatched", 0))
    if not (result.passed and count):
        return []
    return [f"{result.name} passes the {result.tolerance['name']} tolerance with {count} unmatched NaN or Inf"]

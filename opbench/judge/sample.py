"""One block of actual and expected values, with NaN, Inf and overflow sorted out."""

from functools import cached_property
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT64, Array, Format, round_to
from opbench.formula.precision import Precision


class Sample:
    """All arrays are float64 and of one shape.

    `bound` is the error that sound arithmetic could have made before the final cast, and `baseline` is a
    plain implementation's result. Each is there only if a rule asks for it.
    """

    def __init__(
        self,
        actual: Array,
        expected: Array,
        fmt: Format,
        precision: Precision,
        bound: Any = None,
        baseline: Array | None = None,
    ) -> None:
        self.actual, self.format, self.precision, self.bound, self.baseline = (
            actual,
            fmt,
            precision,
            bound,
            baseline,
        )
        self.expected = expected.clip(-fmt.largest, fmt.largest) if precision.saturates else expected
        self.magnitude = np.abs(self.expected)
        self.difference = np.subtract(actual, self.expected)
        np.abs(self.difference, out=self.difference)
        self.max_abs = float(self.difference.max())
        # Where actual or expected is NaN or Inf, and where of those they agree. None in an ordinary block.
        self.special: Array | None = None
        self.agree: Any = False
        # The flat place of the largest expected value.
        self.largest_place = int(self.magnitude.argmax())
        if not (self.max_abs < np.inf and self.magnitude.flat[self.largest_place] <= fmt.largest):
            self._sort_out_specials()

    def _sort_out_specials(self) -> None:
        finite = np.isfinite(self.expected)
        self.special = ~(finite & np.isfinite(self.actual))
        self.agree = same_special(self.actual, round_to(self.expected, self.format))
        if self.precision.truncates:
            # Rounding toward zero stops at the largest value.
            stopped = finite & (self.magnitude > self.format.largest)
            stopped &= self.actual == np.copysign(self.format.largest, self.expected)
            self.special, self.agree = self.special | stopped, self.agree | stopped
        self.difference[self.special] = np.inf
        self.difference[self.agree] = 0.0
        self.magnitude[~finite] = 0.0
        self.max_abs = float(self.difference.max())

    @cached_property
    def rounded(self) -> Array:
        """The expected values as the output dtype holds them."""
        return round_to(self.expected, self.format)

    def may_overflow(self, reach: Any) -> Array:
        """Where actual is an Inf that a value within `reach` of the expected one would round to."""
        threshold = np.inf if self.format == FLOAT64 else self.format.overflow_threshold
        reaches = np.sign(self.actual) * self.expected + reach >= threshold
        return np.isinf(self.actual) & np.isfinite(self.expected) & reaches & (not self.precision.saturates)


def same_special(first: Array, second: Array) -> Array:
    """Where both are NaN, or both the same Inf."""
    return (np.isnan(first) & np.isnan(second)) | (np.isinf(first) & (first == second))

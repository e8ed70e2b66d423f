"""The public functions."""

from opbench.maths import erf
from opbench.ops.user import operator

__all__ = ["erf", "operator"]

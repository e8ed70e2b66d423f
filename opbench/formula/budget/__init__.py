"""Error-tracking arrays, from which the `auto` tolerance is derived. docs/tolerances.md gives the rules."""

# Importing a module of rules registers them.
from opbench.formula.budget import choices, elementwise, reductions, structure  # noqa: F401
from opbench.formula.budget.sums import RunningSum
from opbench.formula.budget.tracked import ErrorModel, Tracked

__all__ = ["ErrorModel", "RunningSum", "Tracked"]

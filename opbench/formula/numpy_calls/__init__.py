"""NumPy's calls in terms of nodes. Importing a module registers its calls."""

from opbench.formula.numpy_calls import elementwise, indexing, moves, products, reductions  # noqa: F401

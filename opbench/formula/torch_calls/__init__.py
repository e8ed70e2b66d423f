"""ATen's operators as NumPy formulas. Importing a module registers its rules; none of them imports PyTorch."""

from opbench.formula.torch_calls import elementwise, fused, indexing, losses, moves, products, reductions, windows  # noqa: F401

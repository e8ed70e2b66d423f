"""A precision test harness for accelerator kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opbench.api import assert_close, check, erf, operator, rounded, run

__version__ = "0.1.0"
__all__ = ["assert_close", "check", "erf", "operator", "rounded", "run"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `opbench --help` imports no NumPy.
    if name in __all__:
        return getattr(import_module("opbench.api"), name)
    raise AttributeError(f"module 'opbench' has no attribute {name!r}")

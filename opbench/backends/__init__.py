"""Ways to obtain actual outputs."""

from collections.abc import Sequence
from pathlib import Path

from opbench.backends.base import Backend, BackendSpec
from opbench.backends.sim import SimBackend
from opbench.cases.case import Case
from opbench.errors import OpbenchError


def operator_files(spec: BackendSpec) -> list[Path]:
    """The backend's own file, if it defines operators that the case files may name."""
    return []


def check_backend(spec: BackendSpec, cases: Sequence[Case]) -> None:
    """Refuse a backend that could judge nothing, before any work starts."""
    if not spec.is_simulator:
        raise OpbenchError(f"unknown backend {spec.name}")


def open_backend(spec: BackendSpec) -> Backend:
    return SimBackend()

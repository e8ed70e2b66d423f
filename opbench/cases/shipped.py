"""Where the case files that come with opbench are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def shipped_cases() -> Path:
    """A wheel carries them inside the package. A checkout has them beside it."""
    packaged = _PACKAGE / "cases" / "starter"
    return packaged if packaged.is_dir() else _PACKAGE.parent / "cases"

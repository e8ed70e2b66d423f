"""Eight operators as a user would write them, with their cases and their kernels."""

from pathlib import Path

from . import elementwise, reductions

FORMULAS = Path(__file__).with_name("formulas.py")
CASES = FORMULAS.with_suffix(".yaml")

SOUND = elementwise.SOUND + reductions.SOUND
FAULTY = elementwise.FAULTY + reductions.FAULTY
UNLISTED = elementwise.UNLISTED + reductions.UNLISTED

"""Kernels that share no code with opbench, to measure its false alarms and its misses.

SOUND kernels compute in float32 and should pass. FAULTY kernels each hold one mistake from opbench's list of
faults. UNLISTED kernels hold mistakes from outside that list.

A kernel takes its operator's inputs and attributes by keyword, leaves the inputs unchanged, and returns every
output by name in the dtype of the first input.
"""

from .faulty import FAULTY
from .kernel import Kernel
from .sound import SOUND
from .unlisted import UNLISTED

__all__ = ["FAULTY", "SOUND", "UNLISTED", "Kernel"]

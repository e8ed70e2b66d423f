"""Kernels that share no code with opbench, to measure its false alarms and its misses.

SOUND kernels compute in float32 and should pass. FAULTY kernels each hold one mistake from opbench's list of
faults. UNLISTED kernels hold mistakes from outside that list. All three are model-labelled. These are for the
built-in operators, and `own` has the same three lists for eight formulas of a user's.

A kernel takes its operator's inputs and attributes by keyword, leaves the inputs unchanged, and returns every
output by name in its default dtype.
"""

from . import attentions, faulty, losses, products, quantizers, sound, unlisted
from .kernel import Kernel

_FAMILIES = (products, attentions, losses, quantizers)

SOUND = [kernel for module in (sound, *_FAMILIES) for kernel in module.SOUND]
FAULTY = [kernel for module in (faulty, *_FAMILIES) for kernel in module.FAULTY]
UNLISTED = [kernel for module in (unlisted, *_FAMILIES) for kernel in module.UNLISTED]

__all__ = ["FAULTY", "SOUND", "UNLISTED", "Kernel"]

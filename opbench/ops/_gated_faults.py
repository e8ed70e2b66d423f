"""The mistakes that geglu and geglu_grad share."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from opbench.arrays.formats import FLOAT16, FLOAT32
from opbench.formula.maths import narrowed
from opbench.formula.operator import Problem
from opbench.ops._gated import tanh_argument
from opbench.ops.mistakes import Mistake


def unguarded_tanh(z: Any) -> Any:
    growth = narrowed(np.exp(2 * tanh_argument(z)), FLOAT32)
    return (growth - 1) / (growth + 1)


def _lost_beyond(limit: float, sign: int, z: Any, sound: Any) -> Any:
    u = tanh_argument(z)
    return np.where((sign * u if sign else np.abs(u)) > limit, np.nan, sound)


def overflows() -> Iterator[tuple[str, Callable[[Any, Any], Any]]]:
    """Other forms of tanh(u) by exp, as (description, function of the gate and a sound value to that value or NaN)."""
    for fmt, power, sign in product((FLOAT32, FLOAT16), (2, 1, 4), (1, -1, 0)):
        exponent = {1: "{}u", -1: "-{}u", 0: "{}|u|"}[sign].format(power if power > 1 else "")
        description = f"a tanh(u) that gives NaN where exp({exponent}) overflows {fmt.name}"
        yield description, partial(_lost_beyond, math.log(fmt.largest) / power, sign)


def attribute_mistakes(problem: Problem) -> Iterator[Mistake]:
    def overriding(**wrong: Any) -> Callable[..., Any]:
        return lambda *inputs, **attributes: problem.op.formula(*inputs, **{**attributes, **wrong})

    asked = problem.attributes["approximate"]
    other = "erf" if asked == "tanh" else "tanh"
    yield Mistake("wrong-gelu", f"the {other} GELU where the case asks for {asked}", overriding(approximate=other))
    swapped = overriding(activate_left=not problem.attributes["activate_left"])
    yield Mistake("halves-swapped", "the gate and the value exchanged", swapped)

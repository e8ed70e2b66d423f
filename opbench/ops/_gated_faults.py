"""The mistakes that geglu and geglu_grad share."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opbench.formats import FLOAT32
from opbench.maths import narrowed
from opbench.ops._gated import tanh_argument
from opbench.ops.mistakes import Mistake
from opbench.ops.spec import Problem


def unguarded_tanh(z: Any) -> Any:
    growth = narrowed(np.exp(2 * tanh_argument(z)), FLOAT32)
    return (growth - 1) / (growth + 1)


def attribute_mistakes(problem: Problem) -> Iterator[Mistake]:
    def overriding(**wrong: Any) -> Callable[..., Any]:
        return lambda *inputs, **attributes: problem.op.formula(*inputs, **{**attributes, **wrong})

    asked = problem.attributes["approximate"]
    other = "erf" if asked == "tanh" else "tanh"
    yield Mistake("wrong-gelu", f"the {other} GELU where the case asks for {asked}", overriding(approximate=other))
    swapped = overriding(activate_left=not problem.attributes["activate_left"])
    yield Mistake("halves-swapped", "the gate and the value exchanged", swapped)

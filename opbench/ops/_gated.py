"""The mathematics and the signature that geglu and geglu_grad share."""

import math
from typing import Any

import numpy as np

from opbench.formula.maths import erf
from opbench.formula.operator import Attribute, Attributes, Operator, Shapes
from opbench.formula.partition import Partition

ATTRIBUTES = (
    Attribute("dim", -1, whole=True),
    Attribute("approximate", "tanh", choices=("tanh", "erf")),
    Attribute("activate_left", False),
)
ROOT_2_OVER_PI = math.sqrt(2 / math.pi)
CUBIC = 0.044715


def value_and_gate(x: Any, dim: int, activate_left: bool) -> tuple[Any, Any]:
    first, second = np.split(x, 2, axis=dim)
    return (second, first) if activate_left else (first, second)


def tanh_argument(z: Any) -> Any:
    return ROOT_2_OVER_PI * (z + CUBIC * (z * z * z))


def tanh_slope(z: Any, t: Any) -> Any:
    """The derivative of the tanh form, given t = tanh(tanh_argument(z))."""
    return 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * (ROOT_2_OVER_PI * (1 + 3 * CUBIC * (z * z)))


def _gelu_tanh(z: Any) -> Any:
    return 0.5 * z * (1 + np.tanh(tanh_argument(z)))


def _gelu_erf(z: Any) -> Any:
    return 0.5 * z * (1 + erf(z / math.sqrt(2)))


def _slope_tanh(gate: Any) -> Any:
    # Beyond 10 the slope is exactly 0 or 1 in float64, and only its error bound would go on growing.
    z = np.clip(gate, -10, 10)
    return tanh_slope(z, np.tanh(tanh_argument(z)))


def _slope_erf(z: Any) -> Any:
    return 0.5 * (1 + erf(z / math.sqrt(2))) + z * np.exp(-0.5 * (z * z)) / math.sqrt(2 * math.pi)


GELU = {"tanh": _gelu_tanh, "erf": _gelu_erf}
GELU_SLOPE = {"tanh": _slope_tanh, "erf": _slope_erf}


def partition(op: Operator, shapes: Shapes, attributes: Attributes) -> Partition:
    """x as [N, 2, M] and the tensors of half its size as [N, 1, M]: elementwise in N and M."""
    dim = attributes["dim"] % len(shapes["x"])
    rows, half = math.prod(shapes["x"][:dim]), math.prod(shapes["x"][dim:]) // 2
    views = {name: (rows, 2 if shape == shapes["x"] else 1, half) for name, shape in shapes.items()}
    return Partition(shapes, views, {**attributes, "dim": 1}, inner_axis=2)

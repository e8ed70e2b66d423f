"""Inputs chosen to make sound kernels err as much as they can, and running the independent kernels on them."""

import random
from dataclasses import replace

import numpy as np

from opbench import ops
from opbench.arrays.formats import TENSOR_FORMATS, store, widen
from opbench.cases.inputs import make_problem
from opbench.formula import reference
from tests.kernels import SOUND
from tests.support import DTYPES, one_case, verdict_of

LENGTHS = (1, 2, 3, 5, 8, 13, 33, 64, 100, 257, 769, 1024, 2049, 4096, 4099, 12301, 32768)
MILLION = 1_000_003
KINDS = (
    "normal", "positive", "constant", "sorted", "ramp", "periodic", "outliers", "large-mean", "tiny-variance",
    "subnormal", "integers", "wide",
)  # fmt: skip


def _source(kind, dtype, draw):
    size = 10 ** draw.uniform(-2, 1)
    return {
        "positive": {"dist": "uniform", "low": 0, "high": size},
        "constant": {"dist": "constant", "value": size * draw.choice([1, -1])},
        "ramp": {"dist": "linspace", "low": draw.choice([0, -size, size / 2]), "high": size},
        "outliers": {"dist": "outliers"},
        "large-mean": {"mean": draw.choice([10, 100, 1000, -300]), "std": draw.choice([1, 3])},
        "tiny-variance": {"mean": draw.choice([0, 0, 1]), "std": 10 ** draw.uniform(-5, -2)},
        "subnormal": {"std": TENSOR_FORMATS[dtype].smallest_normal * draw.choice([0.1, 1, 10])},
        "integers": {"dist": "integers", "low": draw.choice([0, -5]), "high": 5},
        "wide": {"dist": "uniform", "low": -30, "high": 30},
    }.get(kind, {"dist": "normal"})


def _rearranged(kind, stored, fmt, axis, draw):
    values = np.moveaxis(widen(stored), axis, -1)
    if kind == "sorted":
        values = np.sort(values)[..., :: draw.choice([1, -1])]
    elif kind == "periodic":
        period = draw.choice([2, 3, 4, 8, 16, 64])
        pattern = values[..., :period]
        if draw.random() < 0.5:
            pattern = pattern - pattern.mean(axis=-1, keepdims=True)
        values = pattern[..., np.arange(values.shape[-1]) % period]
    return np.ascontiguousarray(store(np.moveaxis(values, -1, axis), fmt))


def stress_problem(op, seed, length=None):
    """A case with its inputs, the kind of those, and the length of its long axis. The seed fixes them all."""
    draw = random.Random(f"{op}:{seed}")
    operator, dtype, kind = ops.builtin(op), draw.choice(DTYPES), draw.choice(KINDS)
    if (op, kind) == ("quantize", "subnormal"):
        # In the other dtypes the scale's reciprocal overflows float32, which is a real loss.
        dtype = "float16"
    length = length or draw.choice(LENGTHS)
    across = max(1, min(draw.choice([3, 16, 40]), 60_000 // length))
    names = [tensor.name for tensor in operator.inputs]
    choices = {
        "epsilon": [1e-5, 1e-5, 1e-6, 1e-3],
        "axis": [-1, -1, 0],
        "approximate": ["tanh", "erf"],
        "activate_left": [False, True],
    }
    attributes = {each.name: draw.choice(choices[each.name]) for each in operator.attributes if each.name in choices}
    sums_rows = op == "layernorm_grad_beta" or (op == "layernorm_backward" and draw.random() < 0.3)
    axis = 0 if sums_rows else attributes.get("axis", -1)
    shape = (length, across) if axis == 0 else (across, length * (2 if op == "geglu" else 1))
    kinds = {"x" if "x" in names else names[0]: kind}
    if op == "matmul":
        attributes["sizes"] = {"N": 3}
    elif op.startswith("attention"):
        # The long axis is that of the keys, and what is summed along it is v.
        shape, axis, kinds = (1, 1, min(across, 5), 4), 2, {"v": kind}
        attributes |= {"sizes": {"T": length}, "causal": draw.random() < 0.5}
    # The other inputs stay near 1: a product that overflows float16 is a real loss, not a false alarm.
    for name in sorted({"dy", "res_for_gamma", "gamma", "b", "do"} & set(names) - set(kinds)):
        kinds[name] = draw.choice(["normal", "normal", "positive", "constant", "ramp"])
    sources = {name: _source(each, dtype, draw) for name, each in kinds.items()}
    case = one_case(op, shape, dtype, seed=seed, inputs=sources, **attributes)
    problem = make_problem(case)
    first = next(iter(kinds))
    inputs = {**problem.inputs, first: _rearranged(kind, problem.inputs[first], case.dtype, axis, draw)}
    problem = replace(problem, inputs=inputs)
    derived = reference.derived_inputs(problem, [name for name, source in case.inputs.items() if source.is_derived])
    return case, replace(problem, inputs=inputs | derived), kind, length


def stress_runs(op, seed, length=None):
    """(label, share of the budget used) for each sound kernel of the operator."""
    case, problem, kind, length = stress_problem(op, seed, length)
    runs = []
    for kernel in SOUND:
        if kernel.fits(case):
            worst = max(verdict_of(kernel.function, case, problem).outputs, key=lambda output: output.used)
            runs.append((f"{case.id} {kind} {kernel.name} {worst.name}", worst.used))
    return runs

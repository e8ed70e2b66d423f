"""Making a case's input tensors."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from opbench.arrays.files import open_tensor
from opbench.arrays.formats import Array, store
from opbench.arrays.generate import generate
from opbench.cases.case import Case
from opbench.formula import reference
from opbench.formula.operator import Problem


def make_problem(case: Case) -> Problem:
    """The case with its inputs, which are read-only: no kernel can change what the reference sees."""
    inputs: dict[str, Array] = {}
    for name, source in case.inputs.items():
        shape, fmt = case.slots[name].shape, case.slots[name].format
        if source.values is not None:
            inputs[name] = store(source.values, fmt).reshape(shape)
        elif source.file is not None:
            inputs[name] = open_tensor(source.file, fmt, shape).read(fmt).reshape(shape)
        elif source.dist:
            inputs[name] = generate(source.dist, source.parameters, shape, fmt, case.seed, name)
    problem = Problem(case.op, case.attributes, case.dtype, case.precision, case.slots, inputs)
    inputs |= reference.derived_inputs(problem, case.inputs.keys() - inputs.keys())
    for tensor in inputs.values():
        tensor.flags.writeable = False
    return replace(problem, inputs={name: inputs[name] for name in case.inputs})


def inputs_hash(case: Case, inputs: Mapping[str, Array]) -> str:
    """Names the inputs. A generated or derived tensor is fixed by its description, so only that is hashed."""
    digest = hashlib.sha256()
    for name, source in case.inputs.items():
        digest.update(repr((name, case.slots[name].format.name, case.slots[name].shape)).encode())
        if source.dist:
            parameters = sorted((key, float(value)) for key, value in source.parameters.items())
            digest.update(repr((source.dist, parameters, case.seed)).encode())
        elif source.is_derived:
            digest.update(repr(sorted(item for item in case.attributes.items() if item[0] != "epsilon")).encode())
        else:
            digest.update(inputs[name].astype(inputs[name].dtype.newbyteorder("<"), copy=False).data)
    return digest.hexdigest()[:32]

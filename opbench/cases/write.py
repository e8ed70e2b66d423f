"""A case as plain data or YAML that loads back as the same case."""

from collections.abc import Mapping
from typing import Any

import yaml

from opbench.arrays.generate import DISTRIBUTIONS
from opbench.cases.case import Case, Input
from opbench.judge.rules import Tolerance


def tolerance_keys(tolerance: Tolerance) -> dict[str, Any]:
    fixed = {"rtol": tolerance.rtol, "atol": tolerance.atol}
    keys: dict[str, Any] = fixed if tolerance.name == "fixed" else {"tolerance": tolerance.name}
    return keys | ({"mismatch_ratio": tolerance.mismatch_ratio} if tolerance.mismatch_ratio else {})


def _source_keys(source: Input, can_derive: bool) -> dict[str, Any]:
    if source.values is not None:
        return {"values": source.values.tolist()}
    if source.file is not None:
        return {"file": str(source.file.absolute())}
    defaults = DISTRIBUTIONS.get(source.dist, {})
    # As text, -0.0 differs from 0.0, as it does in the inputs' hash.
    parameters = {key: value for key, value in source.parameters.items() if repr(value) != repr(defaults[key])}
    is_implied = source.is_derived or (source.dist == "normal" and not parameters and not can_derive)
    return {} if is_implied else {"dist": source.dist, **parameters}


def to_mapping(case: Case) -> dict[str, Any]:
    """Only what differs from the defaults."""

    def dtype_key(name: str) -> dict[str, str]:
        return {} if case.slots[name].format == case.dtype else {"dtype": case.slots[name].format.name}

    inputs, outputs = {}, dict[str, Any]()
    for tensor in case.op.inputs:
        source = case.inputs[tensor.name]
        layout = {} if source.layout == "contiguous" else {"layout": source.layout}
        if keys := _source_keys(source, tensor.derive is not None) | dtype_key(tensor.name) | layout:
            inputs[tensor.name] = keys
    # Listing an optional output would require it, so the case's own level carries that one's tolerance.
    shared = next((each for name, each in case.tolerances.items() if name not in case.required), None)
    shared = shared or next(iter(case.tolerances.values()))
    for tensor in case.op.outputs:
        if tensor.name not in case.tolerances:
            outputs[tensor.name] = False
        elif tensor.name in case.required:
            own = case.tolerances[tensor.name]
            ratio = {"mismatch_ratio": 0.0} if own.name == "fixed" and shared.mismatch_ratio else {}
            keys = dtype_key(tensor.name) | ({} if own == shared else ratio | tolerance_keys(own))
            if keys or tensor.optional:
                outputs[tensor.name] = keys or True
    optional: dict[str, Any] = {
        "seed": case.seed,
        "sizes": dict(case.sizes),
        "inputs": inputs,
        "outputs": outputs,
        "precision": dict(case.stated_precision),
        "sim": {**case.sim.stated, **({"xfail": case.sim.xfail} if case.sim.xfail else {})},
        "may_overwrite": list(case.may_overwrite),
        "tags": list(case.tags),
        "skip": case.skip,
        "xfail": case.xfail,
    }
    return {
        "op": case.op.name,
        "name": case.name,
        "shape": list(case.shape),
        "dtype": case.dtype.name,
        **{
            each.name: case.attributes[each.name]
            for each in case.op.attributes
            if case.attributes[each.name] != each.default
        },
        **({} if shared == Tolerance() else tolerance_keys(shared)),
        **{key: value for key, value in optional.items() if value},
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def to_yaml(mapping: Mapping[str, Any]) -> str:
    return yaml.dump(
        dict(mapping), Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
    )

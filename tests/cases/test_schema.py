import jsonschema
import pytest
import yaml

from opbench.cases import fields
from opbench.cases.load import cases_from
from opbench.cases.schema import case_file_schema
from opbench.errors import OpbenchError
from tests.conftest import ROOT

VALIDATOR = jsonschema.Draft7Validator(case_file_schema({}))
LEAST = {"op": "layernorm", "shape": [4, 8], "dtype": "float16"}


def test_the_command_prints_a_valid_schema_of_every_key(cli):
    schema = cli("schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    assert {*fields.CASE.fields, "cases", "epsilon"} <= set(schema["properties"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("cases/*.yaml")), ids=lambda path: path.name)
def test_shipped_cases_validate(path):
    for document in yaml.safe_load_all(path.read_text(encoding="utf-8")):
        VALIDATOR.validate(document)


@pytest.mark.parametrize(
    "text",
    [
        "{op: LayerNormGrad, shapes: [32x1024, [7, 9]], dtypes: [fp16, bf16], eps: 1e-5}",
        "{shape: 8, dtype: half, cases: [{op: cumsum, dim: 0}, {op: rmsnorm, epsilon: [1e-3, 0.1]}]}",
        "{op: softmax, dtype: float32, cases: [{shape: [2]}, {op: rmsnorm, shape: [2], inputs: {gamma: {std: 2}}}]}",
        "{op: layernorm, shape: [2], dtype: float, outputs: {mean: false, y: {rtol: 0, atol: 1}, inv_std: }}",
    ],
)
def test_what_the_loader_takes_validates(text):
    assert cases_from(yaml.safe_load(text), {})
    VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize("as_entry", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "op: layernrom",
        "dtype: int7",
        "shape: [-1, 4]",
        "epsilom: 1",
        "epsilon: small",
        "approximate: erf",
        "seed: -1",
        "tolerance: loose",
        "{tolerance: torch, rtol: 1, atol: 1}",
        "inputs: {dy: {std: 2}}",
        "inputs: {x: {dist: gauss}}",
        "inputs: {x: {sigma: 2}}",
        "inputs: {x: {dist: normal, file: x.npy}}",
        "inputs: {x: false}",
        "inputs: {x: {layout: padded, strides: [8, 1]}}",
        "shape: {random: 3}",
        "sizes: {k: 3}",
        "outputs: {z: false}",
        "precision: {rounding: up}",
        "sim: {chip: tpu}",
        "sim: {algorithm: sklansky}",
        "may_overwrite: [y]",
        "cases: []",
    ],
)
def test_a_mistake_that_the_loader_refuses_does_not_validate(text, as_entry):
    document = LEAST | ({"cases": [yaml.safe_load(text)]} if as_entry else yaml.safe_load(text))
    with pytest.raises(OpbenchError):
        cases_from(document, {})
    assert not VALIDATOR.is_valid(document)


@pytest.mark.parametrize("key", LEAST)
def test_a_required_key_is_at_the_top_or_in_every_entry(key):
    rest = {name: value for name, value in LEAST.items() if name != key}
    assert not VALIDATOR.is_valid(rest)
    assert not VALIDATOR.is_valid(rest | {"cases": [LEAST, {"name": "other"}]})
    assert VALIDATOR.is_valid(rest | {"cases": [LEAST]})


def test_a_users_operator_joins_with_ops(cli, write):
    source = """
        import opbench

        @opbench.operator(inputs={"x": "n"}, outputs={"y": "n"})
        def scaled(x, *, factor=2.0):
            return x * factor
    """
    document = {"op": "scaled", "shape": [4], "dtype": "float16", "factor": 3}
    assert not VALIDATOR.is_valid(document)
    jsonschema.validate(document, cli("schema", "--ops", write("ops.py", source)).json)

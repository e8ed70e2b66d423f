from pathlib import Path

import numpy as np
import pytest

CASES = "{op: layernorm, shape: [3, 40], dtype: [float16, bfloat16, float32]}"
SCAN = "{op: cumsum, shape: [3], dtype: float32, inputs: {x: {values: [1, 2, 4]}}}"
SAVED = Path("out/cumsum/c-float32-3/output/y.npy")


def figures(outcome):
    return [(case["status"], case["warnings"], case["outputs"]) for case in outcome.json["cases"]]


@pytest.mark.parametrize("more", [[], ["--set", "sim.fault=zeros"]])
def test_dump_reads_back_what_was_saved(cli, write, more):
    write("c.yaml", CASES)
    first = cli("run", "c.yaml", *more, "--save-outputs", "out", "--json", "-")
    again = cli("run", "c.yaml", *more, "--backend", "dump:out", "--json", "-")
    assert (again.code, figures(again)) == (1 if more else 0, figures(first))


@pytest.mark.parametrize("dtype", ["int64", "bool", "float64", "e4m3", "e5m2", "float4_e2m1fn", "float8_e8m0fnu"])
def test_dump_reads_back_every_kind_of_dtype(cli, write, dtype):
    write("o.py", "import opbench\n@opbench.operator(inputs={'x': '...'}, outputs={'y': '...'})\ndef same(x): return x")
    words = ["run", write("c.yaml", f"{{op: same, shape: [[], [2, 3]], dtype: {dtype}}}"), "--ops", "o.py"]
    words += ["--rtol", 0, "--atol", 0, "--json", "-"]
    first = cli(*words, "--backend", write("k.py", "def same(x): return x.copy()"), "--save-outputs", "out")
    assert (first.code, figures(cli(*words, "--backend", "dump:out"))) == (0, figures(first))


def test_under_seeds_the_cases_own_seed_is_saved(cli, write):
    write("c.yaml", CASES)
    assert cli("run", "c.yaml", "--seeds", 3, "--save-outputs", "out").code == 0
    assert cli("run", "c.yaml", "--backend", "dump:out").code == 0


def test_numpy_reads_the_file_and_a_broken_kernel_leaves_no_old_one(cli, write):
    write("c.yaml", SCAN)
    cli("run", "c.yaml", "--save-outputs", "out")
    assert np.load(SAVED).tolist() == [1, 3, 7]
    write("k.py", "def cumsum(x): raise ValueError")
    assert cli("run", "c.yaml", "--backend", "k.py", "--save-outputs", "out").code == 1
    assert not SAVED.exists()


@pytest.mark.parametrize(
    ("more", "expected"),
    [(["./out/", "--backend", "dump:out"], "reads its outputs from that folder"), (["c.yaml"], "that is a file")],
)
def test_an_unfit_folder_is_refused(cli, write, more, expected):
    cli("run", write("c.yaml", SCAN), "--save-outputs", "out")
    outcome = cli("run", "c.yaml", "--save-outputs", *more)
    assert (outcome.code, expected in outcome.err, SAVED.exists()) == (2, True, True)

import re
import shlex

import numpy as np
import pytest
import yaml

from opbench.cases.inputs import make_problem
from opbench.judge.standards import STANDARDS
from opbench.runner.explain import shrink
from tests.support import as_float64, one_case

SCAN = "{op: cumsum, shape: [6, 500], dtype: float32}"
# The carry is lost after 96 elements, which takes three tiles to recognise.
RESTARTS = """
import numpy as np

def cumsum(x):
    with open("calls.txt", "a") as log:
        print(x.shape, file=log)
    return np.concatenate([np.cumsum(x[:, at : at + 96], -1) for at in range(0, x.shape[1], 96)], -1)
"""


def pasted(outcome):
    """The YAML at the end of the output, and the command in its first line."""
    text = outcome.out[outcome.out.index("# opbench run") :]
    return text, shlex.split(text.splitlines()[0])[2:]


def test_the_smallest_case_can_be_pasted_and_fails(cli, write):
    write("kernel.py", RESTARTS)
    outcome = cli("explain", write("a.yaml", SCAN), "--backend", "kernel.py")
    assert outcome.code == 1
    assert "only from column 96 (a multiple of 32) on" in outcome.out
    text, command = pasted(outcome)
    rows, columns = yaml.safe_load(text)["shape"]
    assert rows == 1
    assert 96 < columns <= 3 * 96
    write("smallest.yaml", text)
    again = cli(*command, "--json", "-")
    assert (again.code, again.json["cases"][0]["causes"][0]["name"]) == (1, "carry-lost")


def test_a_shape_that_fails_in_another_way_is_not_taken(cli, write):
    write(
        "kernel.py",
        """
        import numpy as np

        def cumsum(x):
            y = np.cumsum(x, -1)
            if x.shape[1] < 5:
                raise ValueError("too short")
            if x.shape[1] < 20:
                return y * np.nan
            y[2:, 41:] += np.sin(np.arange(y[2:, 41:].shape[1]) + 1) * 7
            return y
        """,
    )
    assert yaml.safe_load(pasted(cli("explain", write("a.yaml", SCAN), "--backend", "kernel.py"))[0])["shape"] == [
        3,
        42,
    ]


def test_the_search_stops_at_its_limit(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(shrink, "MOST_RUNS", 4)
    write("kernel.py", RESTARTS)
    outcome = cli("explain", write("a.yaml", SCAN), "--backend", "kernel.py")
    assert "the search stopped at its limit" in " ".join(outcome.out.split())
    # One run before the search, and one to check the YAML.
    assert len((tmp_path / "calls.txt").read_text().splitlines()) == 4 + 2


def test_an_axis_that_must_be_even_shrinks_too(cli, write):
    outcome = cli("explain", write("a.yaml", "{op: geglu, shape: [9, 600], dtype: float16, sim: {fault: zeros}}"))
    rows, columns = yaml.safe_load(pasted(outcome)[0])["shape"]
    assert rows == 1
    assert columns in range(2, 34, 2)


def test_the_pasted_case_keeps_the_tolerance_of_the_command(cli, write):
    outcome = cli("explain", write("a.yaml", SCAN), "--rtol", "1e-12", "--atol", "1e-12")
    text, command = pasted(outcome)
    write("smallest.yaml", text)
    assert (outcome.code, cli(*command).code) == (1, 1)


def test_a_users_operator_shrinks_its_sizes(cli, write):
    write(
        "mine.py",
        """
        import opbench

        @opbench.operator(inputs={"a": "m k", "b": "k n"}, outputs={"c": "m n"})
        def product(a, b):
            return a @ b
        """,
    )
    case = "{op: product, shape: [8, 16], sizes: {n: 12}, dtype: float32, sim: {fault: zeros}}"
    text, command = pasted(cli("explain", write("a.yaml", case), "--ops", "mine.py"))
    assert yaml.safe_load(text)["sizes"]["n"] <= 12
    write("smallest.yaml", text)
    assert cli(*command).code == 1


@pytest.mark.parametrize(
    ("source", "reason"), [("values: [1, 2, 3, 4]", "its inline values"), ("file: x.npy", "its file")]
)
def test_given_inputs_cannot_shrink(source, reason, cli, write, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(4, np.float32))
    case = f"{{op: cumsum, shape: [4], dtype: float32, sim: {{fault: zeros}}, inputs: {{x: {{{source}}}}}}}"
    outcome = cli("explain", write("a.yaml", case))
    assert outcome.code == 1
    assert f"Cannot shrink this case: the shape of x is fixed by {reason}." in outcome.out


def test_a_dump_cannot_shrink(cli, write, tmp_path):
    folder = tmp_path / "dumps" / "cumsum" / "a-float32-6x500" / "output"
    folder.mkdir(parents=True)
    np.save(folder / "y.npy", np.ones((6, 500), np.float32))
    outcome = cli("explain", write("a.yaml", SCAN), "--backend", "dump:dumps")
    assert outcome.code == 1
    assert "Cannot shrink this case: a dump holds outputs for this shape alone." in outcome.out


@pytest.mark.parametrize(
    ("op", "shape", "keys", "inputs_at"),
    [
        (
            "layernorm",
            (3, 5, 70),
            {},
            lambda t, i: {"x": t["x"][i], "gamma": t["gamma"][i[2]], "beta": t["beta"][i[2]]},
        ),
        ("cumsum", (3, 70, 5), {"axis": 1}, lambda t, i: {"x": t["x"][i]}),
        (
            "geglu",
            (3, 8, 5),
            {"dim": 1},
            lambda t, i: {"x (first half)": t["x"][i], "x (second half)": t["x"][i[0], i[1] + 4, i[2]]},
        ),
    ],
)
@pytest.mark.parametrize("sim", [{}, {"fault": "zeros"}])
def test_elements_are_shown_with_their_own_inputs(op, shape, keys, inputs_at, sim, cli, write):
    case = {"op": op, "shape": list(shape), "dtype": "bfloat16", "sim": sim, **keys}
    outcome = cli("explain", write("a.yaml", yaml.safe_dump(case)))
    tensors = {k: as_float64(v) for k, v in make_problem(one_case(op, shape, "bfloat16", **keys)).inputs.items()}
    shown = re.findall(r"^  y\[(.*?)\] = .*\n +(.*)", outcome.out, re.MULTILINE)
    assert len(shown) == (5 if sim else 1)
    for index, line in shown:
        wanted = inputs_at(tensors, tuple(map(int, index.split(","))))
        assert line == ", ".join(f"{name} = {value:.8g}" for name, value in wanted.items())


def test_a_passing_case_shows_its_plan_its_margin_and_every_standard(cli, write):
    outcome = cli("explain", write("a.yaml", "{op: softmax, shape: [24, 100], dtype: bfloat16}"))
    assert outcome.code == 0
    for part in ("plan: ascend910b", "closest to its tolerance", "error in bfloat16 ULP"):
        assert part in outcome.out
    assert re.findall(r"^  ([\w-]+)\*? +(?:PASS|FAIL)$", outcome.out, re.MULTILINE) == list(STANDARDS)
    assert "smallest" not in outcome.out


def test_the_map_reads_without_colour_and_fits_80_columns(cli, write):
    write(
        "kernel.py",
        """
        import numpy as np

        def cumsum(x):
            y = np.cumsum(x, -1)
            y[4:, 448:] = np.nan
            return y
        """,
    )
    outcome = cli("explain", write("a.yaml", SCAN), "--backend", "kernel.py")
    rows = [row.replace(":", ".") for row in re.findall(r"^ +\d+ \|(.*)\|$", outcome.out, re.MULTILINE)]
    assert rows == ["." * 63] * 4 + ["." * 56 + "N" * 7] * 2
    assert "\x1b" not in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80


@pytest.mark.parametrize(
    ("keys", "code", "start"),
    [
        ("xfail: known, sim: {fault: zeros}", 0, "XFAIL"),
        ("xfail: known", 1, "XPASS"),
        ("skip: not today", 2, "SKIP"),
        ("sim: {tmp_bytes: 1}", 1, "ERROR"),
    ],
)
def test_exit_codes_are_those_of_run(keys, code, start, cli, write):
    path = write("a.yaml", f"{{op: layernorm_grad, shape: [4, 64], dtype: float32, {keys}}}")
    outcome = cli("explain", path)
    assert outcome.code == cli("run", path).code == code
    assert outcome.out.startswith(start)
    assert ("likely cause: zeros" in outcome.out) == (start == "XFAIL")


def test_more_than_one_case_is_refused_with_ids_to_choose_from(cli, write):
    outcome = cli("explain", write("a.yaml", "{op: cumsum, shape: [4], dtype: [float16, float32]}"))
    assert outcome.code == 2
    assert "2 are selected" in outcome.err
    assert "--id cumsum/a-float16-4" in outcome.err


def test_a_crash_in_the_diagnosis_keeps_the_verdict(cli, write, monkeypatch):
    monkeypatch.setattr("opbench.diagnose.locate.picture", lambda survey: 1 / 0)
    outcome = cli("explain", write("a.yaml", SCAN), "--set", "sim.fault=zeros")
    assert outcome.code == 1
    assert "diagnosis crashed" in outcome.out

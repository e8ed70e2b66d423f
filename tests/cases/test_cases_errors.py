"""Bad case files: each problem has its file, line, cause and nearest choice."""

import json
from pathlib import Path

import pytest

from opbench.cases import limits
from opbench.cases.load import cases_from
from opbench.errors import OpbenchError
from tests import loading
from tests.loading import LEAST

files = loading.files


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("epsilom: 1", "unknown key 'epsilom' for layernorm; did you mean 'epsilon'?"),
        ("axis: 1", "unknown key 'axis' for layernorm"),
        ("chip: mi300", "it belongs under sim"),
        ("shape: [3]", "the key 'shape' is repeated; it is also on line 2"),
        ("shapes: [3]", "the key 'shapes' repeats 'shape'"),
        ("epsilon: -1e-5", "epsilon: must be at least 0, found '-1e-5'"),
        ("epsilon: .nan", "must be finite"),
        ("epsilon: 1e999", "must be finite"),
        ("epsilon: 0,001", "expected a number, found '0,001'"),
        ("epsilon:", "expected a number, found nothing"),
        ("epsilon: []", "an empty list gives no cases"),
        ("seed: 1.5", "expected a whole number"),
        ("seed: -1", "must be at least 0"),
        ("rtol: 1", "rtol is given without atol"),
        ("mismatch_ratio: 2", "must be at most 1"),
        ("tolerance: pytorch", "did you mean 'torch'?"),
        ("tolerance: all", "unknown value 'all'"),
        ("name: a/../b", "would not be safe in a shell or a path"),
        ("name: my case", "such as 'my_case'"),
        ("name: " + "n" * 300, "longer than 220 bytes"),
        ("may_overwrite: [gama]", "did you mean 'gamma'?"),
        ("sizes: {k: 3}", "layernorm has no free size"),
        ("inputs: {gama: {std: 1}}", "no input 'gama'; did you mean 'gamma'?"),
        ("inputs: {x: uniform}", "expected a mapping such as {dist: ...}"),
        ("inputs: {x: {dist: unifrom}}", "did you mean 'uniform'?"),
        ("inputs: {x: {dist: uniform, low: 0}}", "uniform needs high"),
        ("inputs: {x: {dist: uniform, low: 2, high: 1}}", "needs low <= high"),
        ("inputs: {x: {dist: integers, low: 0.5, high: 1}}", "needs whole numbers"),
        ("inputs: {x: {dist: impulse, axis: 2}}", "shape [2, 8] has no axis 2"),
        ("inputs: {x: {value: 2}}", "'value' is for dist: constant or impulse"),
        ("inputs: {x: {std: -1}}", "must be at least 0"),
        ("inputs: {x: {layout: strided}}", "choose from contiguous, padded, transposed"),
        ("inputs: {x: {values: [1, 2]}}", "has shape [2, 8], but its values are [2]"),
        ("inputs: {x: {values: [[1], [2, 3]]}}", "unequal lengths"),
        ("inputs: {x: {values: [one]}}", "expected a number, found 'one'"),
        ("inputs: {x: {file: absent.npy}}", "absent.npy: cannot read"),
        ("inputs: {x: {file: t.yaml}}", "not a .npy file"),
        (f"inputs: {{beta: {{dist: normal, values: {[1] * 8}}}}}", "more than one source"),
        ("outputs: {means: false}", "no output 'means'; did you mean 'mean'?"),
        ("outputs: {y: false}", "at least one required output must stay on"),
        ("outputs: {y: {rtol: -1, atol: 0}}", "outputs.y.rtol: must be at least 0"),
        ("outputs: {y: {rtol: 0, atol: .inf}}", "outputs.y.atol: must be finite"),
        ("outputs: {y: {rtol: 0, atol: 0, tolerance: ck}}", "give either tolerance, or rtol and atol"),
        ("outputs: {y: {tolerance: ck, mismatch_ratio: 0.1}}", "ck has its own share"),
        ("precision: {computes: half}", "unknown key 'computes' in precision; did you mean 'compute'?"),
        ("precision: {compute: [[half, float]]}", "found a list"),
        ("sim: {chip: ascend910}", "did you mean 'ascend910b'?"),
        ("sim: {chip:mi300}", "put a space after the colon"),
        ("sim: {algorithm: welfrod}", "did you mean 'welford'?"),
        ("sim: {fault: zeroes}", "did you mean 'zeros'?"),
        ("sim: {pad: maybe}", "expected true or false"),
        ("cases: []", "expected a list of cases"),
        ("cases: {name: a}", "expected a list of cases"),
        ("cases: [3]", "a case: expected a mapping"),
        ("cases: [{cases: []}]", "top level of a file only"),
        ("name: !!python/object/apply:os.getcwd []", "a case file is plain data"),
        ("name: *absent", "has no complete anchor"),
        ("tags: &loop [*loop]", "has no complete anchor"),
        ("<<: 3", "<< merges mappings"),
        ("[a]: 1", "a key must be text"),
        ("tags: [a, b", "not valid YAML"),
        ("seed:3\nname: a", "a space after the colon"),
        ("\tseed: 3", "indent with spaces, not tabs"),
        ("```", "Markdown"),
        ('name: "C:\\Users"', "single quotes"),
        ("name: a\0", "control character"),
    ],
)
def test_one_mistake_gives_one_located_problem(files, line, said):
    (problem,) = files.problems(LEAST + line + "\n")
    assert problem.startswith("t.yaml:4: ")
    assert said in problem


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ("''", "expected a shape"),
        ("[-1, 4]", "at least 0, found '-1'"),
        ("[2.5]", "a whole number"),
        ("[2, null]", "found nothing"),
        (str([1] * 17), "at most 16 dimensions"),
        ("[2, [3, 4]]", "mixes shapes and bare numbers"),
        ("2x4, 3x4", "is not one shape"),
        ("[2*16, 4*16]", "found '2*16'"),
        ("[2, 7]", "shape [2, 7]: "),
    ],
)
def test_bad_shapes(files, shape, said):
    (problem,) = files.problems(f"op: geglu\ndtype: half\nshape: {shape}")
    assert problem.startswith("t.yaml:3: ")
    assert said in problem


@pytest.mark.parametrize(
    ("text", "start"),
    [
        ("", "t.yaml:1: the file holds no case"),
        ("# op: cumsum", "t.yaml:1: the file holds no case"),
        ("op: cumsum", "t.yaml:1: missing shape, dtype"),
        ("- op: cumsum", "t.yaml:1: a case: expected a mapping"),
        ("shape: 4\ndtype: half\nop: cumsun", "t.yaml:3: unknown operator 'cumsun'; did you mean 'cumsum'?"),
        ("shape: 4\nop: cumsum\ndtype: bf61", "t.yaml:3: dtype: unknown value 'bf61'; did you mean 'bfloat16'?"),
        ("shape: 4\nop: cumsum\ndtype: half\ndim: 1", "t.yaml:4: shape [4]: axis is 1"),
        (LEAST + "eps: 1\nepsilon: 2", "t.yaml:5: the key 'epsilon' repeats the attribute epsilon"),
        (LEAST + "seed: [1, 1, 1]", "t.yaml:1: two cases have the id layernorm/t-float16-2x8-seed=1"),
        (
            LEAST + "cases:\n- name: a\n- name: A",
            "t.yaml:6: the id layernorm/A-float16-2x8 is also that of the case at",
        ),
        (LEAST + "cases:\n- seed: 0\n- seed: x", "t.yaml:6: seed: expected"),
        (LEAST + "cases:\n- seed: 0\n- epsilon: x", "t.yaml:6: epsilon: expected"),
        (LEAST + "sead: 1\ncases: [{name: a}, {name: b}]", "t.yaml:4: unknown key 'sead'"),
        ((LEAST + "skip: caf\xe9").encode("cp1252"), "t.yaml:4: this line is not valid UTF-8"),
        ((LEAST + "seed: x").replace("\n", "\r\n").encode("utf-16"), "t.yaml:4: seed: expected"),
    ],
)
def test_bad_files(files, text, start):
    (problem,) = files.problems(text)
    assert problem.startswith(start)


def test_every_problem_of_every_file_is_reported_and_nothing_runs(cli, write):
    write("s/a.yaml", "op: layernorm\nshape: [-1]\ndtype:\n- fp61\n- half\n- int7\nepsilon: -1\ninputs: {z: {}}")
    write("s/b.yml", "op: nope\nshape: 4\ndtype: half\nsede: 1")
    write("s/c.yaml", "op: [")
    write("s/good.yaml", LEAST)
    outcome = cli("run", "s", "absent.yaml", "-k", "good")
    assert (outcome.code, outcome.out) == (2, "")
    places = [line.split(": ")[1].replace("\\", "/") for line in outcome.err.splitlines()]
    assert places == [
        "absent.yaml",
        *(f"s/a.yaml:{n}" for n in (2, 4, 6, 7, 8)),
        "s/b.yml:1",
        "s/b.yml:4",
        "s/c.yaml:1",
    ]


def nine_fold(template):
    return "".join(f"a{n}: &a{n} {template % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 20))


# The parser would take seconds to reach the real limits, so it is given these.
MOST_CASES, MOST_VALUES = 10_000, 30_000
OVER = MOST_CASES + 1
OVERSIZED = {
    "bytes": (lambda: "#" * (8 << 20) + "\n", "8 MiB"),
    "depth": (lambda: "a: " + "[" * 32 + "]" * 32, "nested deeper than the limit of 32"),
    "endless depth": (lambda: "[" * 100_000, "nested deeper than the limit of 32"),
    "aliased depth": (lambda: f"a: &a {'[' * 20}{']' * 20}\nb: {'[' * 20}*a{']' * 20}", "nested deeper"),
    "aliases": (lambda: "a0: &a0 [x]\n" + nine_fold("[%s]"), "aliases expand"),
    "aliased text": (lambda: f"a: &a {'1' * 9999}\nb: [{'*a, ' * 9999}]", "aliases expand"),
    "product": (lambda: f"{LEAST}seed: {[*range(1001)]}\nepsilon: {[*range(100)]}", "100,100 cases"),
    "entries": (lambda: LEAST + "cases:\n" + "  - seed: 1\n" * OVER, "100,000 cases"),
    "flow entries": (lambda: json.dumps({"cases": [{}] * OVER}), "100,000 cases"),
    "documents": (lambda: "---\n".join([LEAST] * OVER), "100,000 cases"),
    "memory": (lambda: LEAST.replace("[2, 8]", "[100000000, 100000000]"), "of memory is available"),
    "values": (lambda: f"values: [{'1,' * (MOST_VALUES // 2)}]\n---\n" * 3, "30,000 values"),
    "keys": (lambda: "".join(f"k{n}: 1\n" for n in range(10_001)), "10,000 keys"),
    "text": (lambda: "epsilon: " + "1" * 10_001, "10,000 characters"),
    "problems": (lambda: "a: 1\n" * 5000, "stopped reading after 1,000 problems"),
}


@pytest.mark.parametrize("limit", OVERSIZED)
def test_limits(files, limit, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CASES", MOST_CASES)
    monkeypatch.setattr(limits, "MAX_VALUES", MOST_VALUES)
    make, said = OVERSIZED[limit]
    problem = files.problems(make().encode())[0]
    assert problem.startswith("t.yaml:")
    assert said in problem


def test_a_merge_key_bomb_does_not_grow(files):
    problems = files.problems(LEAST + "a0: &a0 {x: 1}\n" + nine_fold("{<<: [%s]}"))
    assert len(problems) == 20
    assert all("unknown key 'a" in problem for problem in problems)


def test_what_is_just_within_a_limit_is_not_refused(files, monkeypatch):
    assert len(files.load(LEAST.encode().ljust(8 << 20, b"#"))) == 1
    assert "nested" not in files.problems("a: " + "[" * 31 + "]" * 31)[0]
    monkeypatch.setattr(limits, "MAX_CASES", 2)
    assert len(files.load(LEAST + "cases: [{seed: 1}, {seed: 2}]")) == 2
    assert len(files.load(f"---\n{LEAST}seed: 1\n---\n{LEAST}---\n")) == 2


def test_the_limit_on_cases_is_for_all_files_together(cli, write, monkeypatch):
    monkeypatch.setattr("opbench.cases.load.MAX_CASES", 6)
    write("a.yaml", LEAST + "epsilon: [1, 2]\nsim: {pad: [true, false]}")
    write("b.yaml", LEAST + "seed: [1, 2]")
    assert cli("list", ".").code == 0
    write("c.yaml", LEAST)
    assert "c.yaml:1: this makes 7 cases" in cli("list", ".").err


def test_a_huge_case_that_will_not_run_is_no_error(files):
    text = LEAST + "cases: [{name: small}, {name: huge, shape: [100000000, 100000000]%s}]"
    assert len(files.load(text % "", substrings=["small"])) == 1
    assert len(files.load(text % ", skip: too large")) == 2


def test_a_tag_runs_no_code(files):
    files.problems(LEAST + "name: !!python/object/apply:os.mkdir [made]")
    assert not Path("made").exists()


def test_python_data_that_holds_itself():
    mapping = {"op": "cumsum"}
    mapping["inputs"] = mapping
    with pytest.raises(OpbenchError, match="nested deeper"):
        cases_from(mapping, {})

import json
import os
import subprocess
import sys

import pytest

from tests.runs import MIXED, start

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="closes descriptors")

CHATTY = """
import atexit, os
import opbench

print("imported")

@opbench.operator(inputs={"x": "... n"}, outputs={"y": "... n"})
def double(x):
    print("printed")
    if "NATIVE" in os.environ:
        os.write(1, b"native\\n")
        atexit.register(print, "left")
    return x + x
"""
DOUBLE = "{op: double, dtype: float32, shape: [2, 3]}"


def unread(*words, cwd):
    """Runs with a pipe that nobody reads as stdout."""
    reader, writer = os.pipe()
    os.close(reader)
    with start(*words, cwd=cwd, stdout=writer) as process:
        os.close(writer)
        errors = process.stderr.read()
    assert "Traceback" not in errors and "BrokenPipe" not in errors
    return process.returncode


@pytest.mark.parametrize(("words", "code"), [(["--json", "-"], 1), (["--op", "softmax"], 0)])
def test_a_closed_pipe_changes_neither_the_exit_code_nor_the_reports(write, tmp_path, words, code):
    assert unread("run", write("c.yaml", MIXED), "--markdown", "m", *words, cwd=tmp_path) == code
    assert "softmax" in (tmp_path / "m").read_text()


def test_a_closed_pipe_stops_no_work(write, tmp_path):
    path = write("c.yaml", "{op: cumsum, dtype: float32, shape: [2, 3], seed: [1, 2, 3]}")
    assert unread("golden", "update", path, cwd=tmp_path) == unread("--help", cwd=tmp_path) == 0
    assert len(list(tmp_path.glob("golden/cumsum/*"))) == 3


def test_closed_descriptors_change_nothing(write, tmp_path):
    write("k.py", "def cumsum(x):\n    print('hello')\n    return x.cumsum(-1)")
    path = write("c.yaml", "{op: cumsum, dtype: float32, shape: [2, 3]}")
    words = ["run", path, "--backend", "k.py", "--json", "r.json", "--markdown", "-"]
    process = start(*words, cwd=tmp_path, stdout=None, stderr=None, preexec_fn=lambda: os.closerange(0, 3))
    assert process.wait() == 0
    assert json.loads((tmp_path / "r.json").read_text())["summary"]["pass"] == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("words", "code"), [(["run"], 0), (["run", "--json", "-"], 2), (["list"], 2)])
def test_a_full_disk_is_an_error_unless_only_tables_are_lost(write, tmp_path, words, code):
    with open("/dev/full", "w") as full:
        process = start(*words, write("c.yaml", DOUBLE.replace("double", "cumsum")), cwd=tmp_path, stdout=full)
    errors = process.communicate()[1]
    assert (process.returncode, "cannot write" in errors, "Traceback" in errors) == (code, bool(code), False)


@pytest.mark.parametrize("words", ["run c.yaml", "list c.yaml", "explain c.yaml", "golden update c.yaml", "schema"])
def test_a_formulas_prints_go_to_stderr(cli, write, words):
    write("c.yaml", DOUBLE)
    outcome = cli(*words.split(), "--ops", write("chatty.py", CHATTY))
    assert (outcome.code, "double" in outcome.out, "imported" in outcome.err) == (0, True, True)
    assert "imported" not in outcome.out and "printed" not in outcome.out


def test_native_and_late_prints_leave_the_json_whole(write, tmp_path, monkeypatch):
    monkeypatch.setenv("NATIVE", "1")
    words = ["run", write("c.yaml", DOUBLE), "--ops", write("chatty.py", CHATTY), "--json", "/dev/stdout"]
    out, errors = start(*words, cwd=tmp_path, stdin=subprocess.DEVNULL).communicate()
    assert json.loads(out)["summary"]["pass"] == 1
    assert {"imported", "printed", "native", "left"} <= set(errors.split())


@pytest.mark.parametrize("error", [MemoryError(), OSError(12, "no memory"), RuntimeError("can't start new thread")])
def test_running_out_of_memory_shows_no_traceback(cli, monkeypatch, error):
    def exhausted(*arguments):
        raise error

    monkeypatch.setattr("opbench.cases.select.load_suite", exhausted)
    outcome = cli("list", "c.yaml")
    assert (outcome.code, outcome.err) == (2, "error: out of memory\n")

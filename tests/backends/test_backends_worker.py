"""A broken kernel costs its own case, and no process outlives the run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks for processes in /proc")

# The width of x chooses the behaviour.
BROKEN = """
import ctypes, os, sys, time
import numpy as np

def cumsum(x):
    width = x.shape[-1]
    with open("pids", "a") as log:
        print(os.getpid(), file=log)
    if width == 2: raise ValueError("bad tile")
    if width == 3: sys.exit(0)
    if width == 4: raise NotImplementedError("no such tile")
    if width == 5: sys.exit(77)
    if width == 6: ctypes.string_at(0)
    if width == 7: print("last words", file=sys.stderr); os._exit(0)
    if width == 8: time.sleep(600)
    if width == 9: input()
    print("from Python")
    os.write(1, b"from C \\xff\\n")
    return np.cumsum(x, -1)
"""
# A child, and a grandchild that leaves the session, as a daemon does.
SPAWNING = """
import os, subprocess, sys, time
import numpy as np

def cumsum(x):
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.run("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, stdout=subprocess.PIPE, text=True)
    with open(os.environ["PIDS"] + ".part", "w") as log:
        print(os.getppid(), os.getpid(), child.pid, daemon.stdout, file=log)
    os.rename(log.name, os.environ["PIDS"])
    if x is None or x.shape[-1] == 2: time.sleep(600)
    if x.shape[-1] == 3: os.abort()
    return np.cumsum(x, -1)

if __name__ == "__main__":
    cumsum(None)
"""


def cases(write, *widths):
    return write("c.yaml", f"op: cumsum\ndtype: float32\nshape: {[[2, width] for width in widths]}")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def pids(tmp_path, monkeypatch):
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: (tmp_path / "pids").read_text().split() if (tmp_path / "pids").exists() else []


def test_each_way_of_breaking_costs_one_case(cli, write, pids):
    write("k.py", BROKEN)
    outcome = cli("run", cases(write, *range(1, 11)), "--backend", "k.py", "--timeout", "2", "--json", "-")
    expected = [
        ("pass", []),
        ("error", ["ValueError: bad tile", 'k.py", line 8, in cumsum']),
        ("error", ["sys.exit(0)"]),
        ("skip", ["no such tile"]),
        ("skip", ["77"]),
        ("error", ["SIGSEGV", "line 12 in cumsum"]),
        ("error", ["exited with status 0", "last words"]),
        ("error", ["timed out after 2 s"]),
        ("error", ["EOFError"]),
        ("pass", []),
    ]
    assert outcome.code == 1
    for case, (status, texts) in zip(outcome.json["cases"], expected, strict=True):
        assert case["status"] == status, case
        assert all(text in case["message"] for text in texts), case
        assert "backends" not in case["message"].replace("test_backends", "")
    assert [pids().count(pid) for pid in dict.fromkeys(pids())] == [6, 1, 1, 2]
    assert outcome.err.count("from Python") == outcome.err.count("from C \\xff") == 2


def test_jobs_give_each_thread_a_worker(cli, write, pids):
    write("k.py", BROKEN)
    outcome = cli("run", cases(write, 10, 6, 11, 12), "--backend", "k.py", "-j", "2", "--json", "-")
    assert [case["status"] for case in outcome.json["cases"]] == ["pass", "error", "pass", "pass"]
    assert len(set(pids())) > 1 and not any(map(is_running, pids()))


@pytest.mark.parametrize(("width", "timeout", "code"), [(1, 300, 0), (2, 2, 1), (3, 300, 1)])
def test_nothing_outlives_a_pass_a_timeout_or_a_crash(cli, write, pids, width, timeout, code):
    write("k.py", SPAWNING)
    assert cli("run", cases(write, width), "--backend", "k.py", "--timeout", timeout).code == code
    assert len(pids()) == 4 and not any(map(is_running, pids()))


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, ["--backend", "k.py"]),
        (signal.SIGTERM, ["--backend", "k.py", "-j", "2"]),
        (signal.SIGKILL, ["--backend", "k.py"]),
        (signal.SIGINT, ["--backend", f"exec:'{sys.executable}' k.py"]),
    ],
)
def test_nothing_outlives_a_stopped_run(write, tmp_path, pids, number, options):
    write("k.py", SPAWNING)
    # A shell's background job ignores SIGINT, and its children would inherit that.
    start = "import signal, opbench.cli as c; signal.signal(signal.SIGINT, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", start, "run", cases(write, 2), *options]
    run = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0)
    try:
        assert eventually(pids)
        os.killpg(run.pid, number)
        printed = run.communicate(timeout=60)[0]
    finally:
        run.kill()
    assert run.returncode == (-number if number == signal.SIGKILL else 130)
    assert b"Traceback" not in printed
    assert eventually(lambda: not any(map(is_running, pids())))

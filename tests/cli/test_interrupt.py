import json
import os
import signal
import sys
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from tests.runs import descendants, living, start, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STALL = """
import pathlib, time
import opbench

def stall():
    pathlib.Path({marker!r}).touch()
    time.sleep(600)
"""
OPERATOR = """
@opbench.operator(inputs={"x": "... n"}, outputs={"y": "... n"})
def double(x, *, stalls=False):
    if stalls:
        stall()
    return x + x
"""
KERNEL = """
def cumsum(x):
    if len(x) == 3:
        stall()
    return x.cumsum(-1)
"""


@pytest.fixture
def interrupt(tmp_path, write):
    def run(code, *arguments, number, to_group=False):
        marker = tmp_path / "stalled"
        write("user.py", STALL.format(marker=str(marker)) + code)
        reports = ["--json", "r.json", "--junit-xml", "r.xml", "--markdown", "r.md"]
        process, family = start("run", "c.yaml", *reports, *arguments, cwd=tmp_path), set()
        try:
            wait_for(lambda: marker.exists() or process.poll() is not None, "the case that stalls")
            assert process.poll() is None, process.communicate()
            family = descendants(process.pid)
            (os.killpg if to_group else os.kill)(process.pid, number)
            out, errors = process.communicate(timeout=120)
            wait_for(lambda: not family & living().keys(), "the children to end")
        finally:
            process.kill()
            for pid in family & living().keys():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        report = json.loads((tmp_path / "r.json").read_text())
        assert (process.returncode, report["complete"]) == (130, False)
        assert "Traceback" not in errors
        assert "(incomplete)" in out
        assert "incomplete" in (tmp_path / "r.md").read_text()
        assert "incomplete" in ElementTree.parse(tmp_path / "r.xml").find(".//error").text
        return [case["status"] for case in report["cases"]], family

    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_users_kernel_is_stopped_and_finished_cases_are_kept(write, interrupt, number):
    write("c.yaml", "{op: cumsum, dtype: float32, shape: [[1, 8], [2, 8], [3, 8], [4, 8]]}")
    statuses, family = interrupt(KERNEL, "--backend", "user.py", number=number)
    assert statuses == ["pass", "pass"]
    assert family


@pytest.mark.parametrize(("number", "to_group"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_worker_processes_end_with_the_run(write, interrupt, number, to_group):
    write("c.yaml", "{op: double, dtype: float32, shape: [300, 1000], stalls: [false, true], seed: [0, 1]}")
    statuses, family = interrupt(OPERATOR, "--ops", "user.py", "-j", 2, number=number, to_group=to_group)
    assert set(statuses) <= {"pass"}
    assert len(family) >= 2


def test_an_interrupt_while_loading_replaces_an_earlier_report(write, interrupt):
    write("c.yaml", "{op: cumsum, dtype: float32, shape: [2, 8]}")
    write("r.json", '{"complete": true}')
    assert interrupt("stall()", "--ops", "user.py", number=signal.SIGTERM)[0] == []


@pytest.mark.slow
def test_a_local_cluster_ends_with_the_run(write, interrupt):
    pytest.importorskip("distributed")
    write("c.yaml", "{op: cumsum, dtype: float32, shape: [[1, 8], [3, 8], [4, 8]]}")
    assert interrupt(KERNEL, "--backend", "user.py", "--cluster", "local", number=signal.SIGINT, to_group=True)[1]

import shlex
from pathlib import Path

from tests.conftest import ROOT


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.yaml")}


def test_the_starter_cases_are_the_shipped_ones(cli):
    assert cli("init").code == 0
    assert contents("cases") == contents(ROOT / "cases") != {}


def test_the_starter_kernels_pass_the_command_that_is_printed(cli):
    command = cli("init", "my project").out.splitlines()[-1]
    outcome = cli(*shlex.split(command)[1:], "--json", "-")
    assert outcome.code == 0
    passed = {case["op"] for case in outcome.json["cases"] if case["status"] == "pass"}
    assert passed == {"layernorm", "rmsnorm", "softmax"}


def test_nothing_is_overwritten(cli, write):
    write("cases/softmax.yaml", "mine")
    Path("my_kernels.py").symlink_to("elsewhere.py")
    outcome = cli("init")
    assert (outcome.code, outcome.out.count("kept ")) == (0, 2)
    assert Path("cases/softmax.yaml").read_text() == "mine"
    assert Path("cases/cumsum.yaml").exists()
    assert not Path("elsewhere.py").exists()


def test_a_file_in_the_way(cli, write):
    write("cases", "mine")
    outcome = cli("init")
    assert outcome.code == 2
    assert "cases: cannot make this folder" in outcome.err

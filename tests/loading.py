"""Loading case files from text, for the tests of the case format."""

import pytest

from opbench.cases.select import Selection, load_suite
from opbench.errors import OpbenchError

LEAST = "op: layernorm\nshape: [2, 8]\ndtype: float16\n"


class Files:
    def __init__(self, write):
        self._write = write

    def load(self, text, name="t.yaml", **selection):
        path = self._write(name, text if isinstance(text, str) else "")
        if isinstance(text, bytes):
            path.write_bytes(text)
        return load_suite(Selection([path.relative_to(path.cwd())], **selection)).cases

    def one(self, text, **options):
        (case,) = self.load(text, **options)
        return case

    def ids(self, text, **options):
        return [case.id for case in self.load(text, **options)]

    def problems(self, text, **options):
        with pytest.raises(OpbenchError) as caught:
            self.load(text, **options)
        return list(caught.value.problems)


@pytest.fixture
def files(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files(write)

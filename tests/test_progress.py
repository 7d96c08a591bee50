import io
import sys
from types import SimpleNamespace

import pytest
from problems import classification

from kernax import SVC


def closed_file():
    file = io.StringIO()
    file.close()
    return file


@pytest.mark.parametrize("verbose", [None, True])
@pytest.mark.parametrize("stream", [None, closed_file(), SimpleNamespace(write=len)])
def test_any_stderr_will_do(monkeypatch, stream, verbose):
    monkeypatch.setattr(sys, "stderr", stream)
    assert SVC(verbose=verbose).fit(*classification(120)).converged_

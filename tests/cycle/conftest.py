import pytest

from tests.support import torch_state


@pytest.fixture(autouse=True)
def _leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = torch_state()
    yield
    assert torch_state() == before


@pytest.fixture(params=["step", "module", "op"])
def depth(request):
    return request.param

import pytest


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Dumps go to the working folder by default."""
    monkeypatch.chdir(tmp_path)

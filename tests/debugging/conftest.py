import pytest

from amp_guard import debugging


@pytest.fixture(autouse=True)
def switches_off(tmp_path, monkeypatch):
    """Paddle's tools are process-wide, so no test may leave one on or leave its settings."""
    monkeypatch.chdir(tmp_path)
    yield
    debugging.disable_operator_stats_collection()
    debugging.enable_tensor_checker(debugging.TensorCheckerConfig(enable=False))


@pytest.fixture
def lines(caplog):
    """A function that gives the lines in Paddle's format that have been logged so far."""
    return lambda: [text for text in caplog.messages if text.startswith("[PRECISION]")]

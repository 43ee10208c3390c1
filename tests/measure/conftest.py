import pytest

from amp_guard.measure import backends, single


@pytest.fixture(params=["compiled", "plain torch"])
def either_backend(request, monkeypatch):
    if request.param == "plain torch":
        monkeypatch.setattr(backends, "loaded", {"cpu": None})
        monkeypatch.setattr(single, "_kernel", None)
    yield
    # A kernel that failed would have been replaced in silence, and the test would prove nothing.
    assert (backends.kernels_for("cpu") is None) == (request.param == "plain torch")

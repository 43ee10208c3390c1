import pytest

from amp_guard.measure import backends, single
from amp_guard.vocabulary.notices import forget_warnings


@pytest.fixture(autouse=True)
def _fresh_notices():
    forget_warnings()


@pytest.fixture(params=["compiled", "plain torch"])
def either_backend(request, monkeypatch):
    if request.param == "plain torch":
        monkeypatch.setattr(backends, "loaded", {"cpu": None})
        monkeypatch.setattr(single, "_kernel", None)
    yield
    # A kernel that failed would have been replaced in silence, and the test would prove nothing.
    assert (backends.kernels_for("cpu") is None) == (request.param == "plain torch")

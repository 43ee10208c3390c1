import contextlib

import pytest

from amp_guard import measure


@pytest.fixture(autouse=True, params=["at_once", "deferred"])
def _either_way_of_reading(request, sandbox):
    with measure.defer_on_cpu() if request.param == "deferred" else contextlib.nullcontext():
        yield

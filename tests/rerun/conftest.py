import gc

import pytest

from tests.cli.conftest import cli, process

__all__ = ["cli", "process"]


@pytest.fixture(autouse=True)
def _in_a_sandbox(sandbox):
    gc.collect()
    yield
    # Checkpoints are kept until the error that stopped the run has been freed.
    gc.collect()

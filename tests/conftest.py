import gc
import logging

import pytest
import torch

from amp_guard.hooks import live_objects
from amp_guard.vocabulary.notices import forget_warnings, logger
from tests.support import torch_state

MODEL_FILES = ["*.json", "model.safetensors", "*.model", "*.txt"]


def pytest_collection_finish():
    # Finding a model asks the garbage collector, which need not look through the libraries.
    gc.collect()
    gc.freeze()
    # Nor need the search of frozen objects go from a fixture to every other test.
    live_objects.NOT_FOLLOWED += pytest.Item, pytest.Collector, pytest.Config, pytest.FixtureRequest


@pytest.fixture(autouse=True, scope="module")
def _later_imports_are_frozen_too():
    yield
    gc.collect()
    gc.freeze()


class _Failures(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.levelno == logging.DEBUG and record.exc_info:
            self.errors.append(record.exc_info[1])


@pytest.fixture(autouse=True)
def own_failures():
    """The guard swallows its own errors, so a test fails on any that it has not cleared."""
    forget_warnings()
    handler = _Failures()
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler.errors
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
    if handler.errors:
        raise AssertionError("the guard's own code failed") from handler.errors[0]


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """An empty working folder, and a check that the guard leaves torch as it found it."""
    monkeypatch.chdir(tmp_path)
    before = torch_state()
    yield tmp_path
    if torch_state() != before:
        # After `from_dump`, files are protected until real training goes on.
        torch.optim.SGD([torch.zeros(1)]).step()
    assert torch_state() == before


@pytest.fixture(params=["step", "module", "op"])
def depth(request):
    return request.param


@pytest.fixture(autouse=True, scope="session")
def _one_thread():
    # The models are tiny, and the test processes share the cores.
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def pretrained():
    """Download a model and return its folder, or skip where the hub cannot be reached."""

    def download(name):
        hub = pytest.importorskip("huggingface_hub")
        try:
            return hub.snapshot_download(name, allow_patterns=MODEL_FILES, ignore_patterns=["*/*"])
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")

    return download

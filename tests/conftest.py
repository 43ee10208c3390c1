import pytest
import torch

from amp_guard.vocabulary.notices import forget_warnings

MODEL_FILES = ["*.json", "model.safetensors", "*.model", "*.txt"]


@pytest.fixture(autouse=True)
def _fresh_notices():
    forget_warnings()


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

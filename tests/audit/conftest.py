import gc

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    """It outlives the test's DDP model. A reducer that frees a gloo group holds the GIL while it
    joins the group's thread, which may be waiting for the GIL."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    gc.collect()
    dist.destroy_process_group()

import json
import select
import socket
from pathlib import Path

import pytest
from lightning.pytorch.loggers import WandbLogger

from amp_guard import NumericsGuard, NumericsGuardCallback
from tests import lightning_support, transformers_support
from tests.support import FORWARD, batches
from tests.trainers.outcomes import failure

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture
def run(sandbox, monkeypatch):
    """An offline run that reports no errors, and asks nothing about the machine or its cloud."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR":
        monkeypatch.setenv(f"WANDB_{folder}", str(sandbox))
    import wandb

    # W&B's default for this is a cloud's metadata address.
    unused = socket.create_server(("127.0.0.1", 0))
    settings = wandb.Settings(
        console="off",
        silent=True,
        disable_git=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_disable_machine_info=True,
        x_stats_coreweave_metadata_base_url=f"http://127.0.0.1:{unused.getsockname()[1]}",
    )
    with unused:
        yield wandb.init(mode="offline", settings=settings)
        wandb.teardown()
        assert not select.select([unused], [], [], 0)[0]


def with_lightning(run, data):
    fit = lightning_support.trainer(NumericsGuard(), logger=WandbLogger(experiment=run)).fit
    return failure(fit, lightning_support.Lit(), lightning_support.loader(data))


def with_transformers(run, data):
    options = {"report_to": ["wandb"], "gradient_accumulation_steps": 1}
    return failure(transformers_support.trainer(data, NumericsGuardCallback(), **options).train)


@pytest.mark.parametrize(
    ("train", "prefix"), [(with_lightning, ""), (with_transformers, "train/")], ids=["pl", "hf"]
)
def test_an_abort_reaches_an_offline_run(train, prefix, run):
    found = train(run, batches(3, {2: FORWARD}))
    assert run.summary[f"{prefix}amp_guard/incidents"] == 1
    [table] = Path(run.dir).glob("media/table/amp_guard/*.json")
    [[step, message]] = json.loads(table.read_text())["data"]
    assert (step, message.splitlines()[0]) == (2, found.headline)

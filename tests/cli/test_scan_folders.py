"""`amp-guard scan` on folders, as trainers and people leave them."""

import argparse
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from tests.processes import python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAN = torch.tensor([torch.nan, 2.0])
APPLE_DOUBLE = b"\x00\x05\x16\x07" + bytes(4092)


def put(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path)


def findings(outcome):
    return [(found["file"], found["name"]) for found in outcome.json["findings"]]


def test_subfolders_are_searched_and_litter_is_not(cli):
    put("run/top.safetensors", {"fine": torch.ones(1)})
    put("run/unet/model.safetensors", {"weight": NAN})
    put("run/a/b/c/d/e/BEST.pth.tar", {"weight": NAN})
    for name in "._top.safetensors", "unet/._a.index.json", "__MACOSX/._a.pt", ".git/lfs/a.pt":
        put(f"run/{name}", APPLE_DOUBLE)
    Path("run/last.safetensors").symlink_to("unet/model.safetensors")
    Path("run/unet/loop").symlink_to("..")
    outcome = cli("scan", "run")
    assert (outcome.code, outcome.err) == (1, "")
    rows = [line.split() for line in outcome.out.splitlines() if line.startswith("weight")]
    assert [row[-1] for row in rows] == ["a/b/c/d/e/BEST.pth.tar", "unet/model.safetensors"]
    assert "3 tensors in 3 files" in outcome.out


def test_a_dump_among_the_checkpoints_is_read_only_if_it_is_named(cli, overflow):
    put("model.pt", {"weight": torch.ones(1)})
    assert "1 tensor in 1 file" in cli("scan", ".").out
    assert cli("scan", overflow).code == 1


def test_a_file_that_cannot_be_read_hides_no_other_and_is_never_clean(cli):
    put("run/1/model.pt", {"weight": NAN})
    put("run/tokens.bin", bytes(range(200)))
    outcome = cli("scan", "run", "--ignore", "other")
    assert (outcome.code, outcome.err.split(": ")[1]) == (1, "passed over run/tokens.bin")

    put("run/2/model.pt", Path("run/1/model.pt").read_bytes()[:300])
    put("run/3/__0_0.distcp", b"")
    put("run/4/pytorch_model.bin", b"<html>Not found</html>")
    Path("run/last.ckpt").symlink_to("gone.ckpt")
    outcome = cli("scan", "run", "--json")
    assert (outcome.code, findings(outcome)) == (1, [("run/1/model.pt", "weight")])
    assert len(outcome.json["unreadable"]) == 4

    put("run/1/model.pt", {"weight": torch.ones(1)})
    outcome = cli("scan", "run")
    assert outcome.code == 2 and "all finite" not in outcome.out
    for words in "2/model.pt: cut short", "no .metadata", "4/pytorch_model.bin", "broken link":
        assert words in outcome.err


def test_the_index_of_a_format_that_was_not_downloaded_is_no_fault(cli):
    for index, shard in ("model.safetensors", "a.safetensors"), ("pytorch_model.bin", "a.bin"):
        put(f"m/{index}.index.json", json.dumps({"weight_map": {"w": shard}}).encode())
    cli("scan", "m").assert_refused("is missing")
    put("m/a.safetensors", {"w": torch.ones(1)})
    assert cli("scan", "m").code == 0


SHARDED = """
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
def save(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    whole = torch.ones(5, 4)
    whole[0, 0], whole[4, 1], whole[4, 3] = torch.nan, torch.nan, -torch.inf
    mesh = init_device_mesh("cpu", (2,))
    state = {str(dim): distribute_tensor(whole, mesh, [Shard(dim)]) for dim in (0, 1)}
    dcp.save({"model": {**state, "replicated": whole}}, checkpoint_id="sharded")
    torch.save(state, f"rank{rank}.pt")
    dist.destroy_process_group()
torch.multiprocessing.start_processes(save, nprocs=2, start_method="fork")
"""


def test_the_shards_of_two_ranks_are_counted_as_one_tensor(cli):
    job = python("-c", SHARDED)
    assert job.returncode == 0, job.stderr
    for path in "sharded", "sharded/.metadata", "sharded/__1_0.distcp":
        result = cli("scan", path, "--json").json
        assert {
            found["name"]: (found["shape"], found["num_nan"], found["num_inf"])
            for found in result["findings"]
        } == dict.fromkeys(["model.0", "model.1", "model.replicated"], ([5, 4], 2, 1))
        assert (result["values"], len(result["files"])) == (60, 3)
    own = cli("scan", "rank0.pt", "--json").json["findings"]
    assert [(found["name"], found["shape"]) for found in own] == [("0", [3, 4]), ("1", [5, 2])]


def test_a_distributed_checkpoint_with_other_objects_and_with_damage(cli):
    state = {"step": 3, "args": argparse.Namespace(ema=NAN), "w": NAN.half(), "fine": torch.ones(9)}
    dcp.save(state, checkpoint_id="run/step-3")
    put("run/step-3/._.metadata", APPLE_DOUBLE)
    assert sorted(name for _, name in findings(cli("scan", "run", "--json"))) == ["args.ema", "w"]

    data = Path("run/step-3/__0_0.distcp")
    put("joined.pt", data.read_bytes())
    cli("scan", "joined.pt").assert_refused("several files joined")
    data.write_bytes(data.read_bytes()[:-9])
    cli("scan", "run").assert_refused(data, "cut short")
    data.unlink()
    cli("scan", "run/step-3/.metadata").assert_refused("'__0_0.distcp' is missing")


def test_code_in_the_metadata_is_not_run(cli):
    class Payload:
        def __reduce__(self):
            return exec, ("open('ran', 'w').close()",)

    metadata = dcp.save({"w": NAN}, checkpoint_id="run")
    metadata.planner_data = Payload()
    put("run/.metadata", pickle.dumps(metadata))
    assert findings(cli("scan", "run", "--json")) == [("run/.metadata", "w")]
    put("run/.metadata", pickle.dumps(Payload()))
    cli("scan", "run").assert_refused(".metadata", "damaged")
    assert not Path("ran").exists()


def test_what_hugging_faces_trainer_and_accelerate_save(cli):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).sum()}

    arguments = transformers.TrainingArguments(
        "out", max_steps=1, save_steps=1, use_cpu=True, report_to=[], max_grad_norm=0
    )
    # A finite gradient whose square is not.
    rows = [{"x": torch.tensor([1e25, 1.0])}]
    trainer = transformers.Trainer(Model(2, 1), arguments, train_dataset=rows)
    try:
        trainer.train()
        trainer.accelerator.save_state("out/accelerate")
    finally:
        trainer.accelerator.state._reset_state(reset_partial_state=True)
    outcome = cli("scan", "out", "--ignore", "*.exp_avg", "--json")
    assert findings(outcome) == [
        ("out/accelerate/optimizer.bin", "state.0.exp_avg_sq"),
        ("out/checkpoint-1/optimizer.pt", "state.0.exp_avg_sq"),
    ]
    read = {Path(file).name for file in outcome.json["files"]}
    assert {"training_args.bin", "rng_state.pth", "random_states_0.pkl"} <= read
    assert outcome.json["unreadable"] == outcome.json["foreign"] == []

"""`amp-guard scan`."""

import argparse
import collections
import enum
import functools
import json
import pickle
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.utils.serialization
from safetensors.torch import save_file

from amp_guard.checkpoints import stored, torch_file
from amp_guard.checkpoints.stored import PIECE_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAN = torch.tensor([torch.nan, 2.0])
EXPECTED = {"broken": (1, 2, 0, 3.0), "wide": (0, 0, 2, 2.0**20), "long": (1, 1, 1, 7e4)}


def weights():
    long = torch.zeros(PIECE_BYTES // 2 + 5)  # two whole pieces and a short one
    long[0], long[PIECE_BYTES // 4], long[-1] = torch.nan, -7e4, torch.inf
    return {
        "fine": torch.tensor([65504.0, -1.0]),
        "broken": torch.tensor([[torch.nan, torch.inf], [-torch.inf, 3]], dtype=torch.float16),
        "wide": torch.tensor([2.0**20, -(2.0**17), 1], dtype=torch.bfloat16),
        "long": long,
        "ids": torch.tensor([10**9]),
        "empty": torch.zeros(0),
    }


def counts(outcome):
    keys = ("num_nan", "num_inf", "num_over_float16", "peak")
    return {found["name"]: tuple(found[key] for key in keys) for found in outcome.json["findings"]}


def repacked(tensors, path, compression):
    torch.save(tensors, original := path.with_suffix(".original"))
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def without_checksums(tensors, path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save(tensors, path)


WRITERS = {
    "no checksums": without_checksums,
    "safetensors": save_file,
    "torch": torch.save,
    "legacy": lambda t, path: torch.save(t, path, _use_new_zipfile_serialization=False),
    "protocol 5": lambda t, path: torch.save(t, path, pickle_protocol=5),
    "legacy 4": lambda t, path: torch.save(t, path, pickle, 4, False),
    "repacked": lambda t, path: repacked(t, path, zipfile.ZIP_STORED),
    "compressed": lambda t, path: repacked(t, path, zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_exact_counts(cli, tmp_path, kind):
    WRITERS[kind](weights(), tmp_path / "model")
    outcome = cli("scan", "model", "--json")
    assert (outcome.code, outcome.json["tensors"], counts(outcome)) == (1, 6, EXPECTED)


def test_as_a_process_it_prints_a_plain_row_for_each_finding(process, tmp_path):
    name = "[bold]" + "very.long." * 20 + "\x1b[2J"
    save_file({name: torch.tensor([torch.nan, 1e5]), "fine": torch.ones(2)}, tmp_path / "m")
    outcome = process("scan", "m")
    assert (outcome.code, outcome.err) == (1, "")
    row = [name.replace("\x1b", "\\x1b"), "float32[2]", "1", "0", "1", "100,000"]
    assert row in [line.split() for line in outcome.out.splitlines()]
    assert "2 tensors in 1 file: 1 with NaN or inf, 1 with values beyond float16." in outcome.out
    assert "\x1b" not in outcome.out


def test_a_clean_checkpoint_exits_0_and_names_its_peak(cli, tmp_path):
    save_file(weights(), tmp_path / "m")
    outcome = cli("scan", "m", "--ignore", "b*", "--ignore", "wide", "--ignore", "long")
    assert (outcome.code, outcome.out.split(":")[0]) == (0, "3 tensors in 1 file, and 3 ignored")
    assert "The largest magnitude is 65,504, in fine." in outcome.out


def test_shards_are_found_from_their_index_or_their_folder(cli, tmp_path):
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(weights())}
    for shard in set(shards.values()):
        save_file({k: v for k, v in weights().items() if shards[k] == shard}, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    (tmp_path / "training_args.bin").write_bytes(b"not tensors")
    assert counts(cli("scan", index, "--json")) == counts(cli("scan", ".", "--json")) == EXPECTED
    (tmp_path / "model-1.safetensors").unlink()
    cli("scan", ".").assert_refused(index.name, "'model-1.safetensors' is missing")


def test_views_and_odd_layouts_count_only_their_own_values(cli, tmp_path):
    base = torch.tensor([[1.0, torch.nan], [2.0, torch.nan], [torch.inf, 3.0]])
    state = {"row": base[2], "column": base[:, 0], "turned": base.t(), "tied": base}
    state |= {"repeated": base[0].expand(4, 2), "loop": [state]}
    torch.save(state, tmp_path / "views.pt")
    found = {name: value[:2] for name, value in counts(cli("scan", "views.pt", "--json")).items()}
    assert found == {
        "row": (0, 1),
        "column": (0, 1),
        "turned": (2, 1),
        "tied": (2, 1),
        "repeated": (4, 0),
    }

    quantized = torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)
    torch.save({"sparse": base.to_sparse(), "quantized": quantized}, tmp_path / "odd.pt")
    outcome = cli("scan", "odd.pt", "--json")
    assert counts(outcome) == {"sparse": (2, 1, 0, 3.0)}
    assert list(outcome.json["unchecked"]) == ["quantized"]


def test_a_lightning_checkpoint_is_read_with_its_optimizer_state_and_settings(cli, tmp_path):
    import pytorch_lightning as pl
    from omegaconf import OmegaConf

    class Model(pl.LightningModule):
        def __init__(self, config, arguments, folder):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    config = OmegaConf.create({"lr": 0.1, "sizes": [1, 2], "more": {"name": "a"}})
    trainer = pl.Trainer(
        max_steps=1,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        callbacks=[pl.callbacks.EarlyStopping("absent", strict=False)],  # its best score is inf
    )
    # A finite gradient whose square is not: only Adam's second moment shows it.
    batches = torch.utils.data.DataLoader(torch.tensor([[1e25, 1.0]]))
    trainer.fit(Model(config, argparse.Namespace(a=1), Path("data")), batches)
    trainer.save_checkpoint("last.ckpt")
    found = counts(cli("scan", "last.ckpt", "--json"))
    assert {name: value[:3] for name, value in found.items()} == {
        "optimizer_states.0.state.0.exp_avg": (0, 0, 1),
        "optimizer_states.0.state.0.exp_avg_sq": (0, 1, 0),
    }


@pytest.mark.parametrize("kind", ["torch", "legacy"])
def test_code_in_a_pickle_is_stepped_over_and_not_run(cli, tmp_path, kind):
    class Payload:
        def __reduce__(self):
            return exec, ("open('ran', 'w').close()",)

    WRITERS[kind]({"extra": Payload(), "weight": NAN}, tmp_path / "m.pt")
    assert list(counts(cli("scan", "m.pt", "--json"))) == ["weight"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["safetensors", "torch", "legacy"])
@pytest.mark.parametrize("kept", [0.0001, 0.6])
def test_a_cut_file_gets_one_line(cli, tmp_path, kind, kept):
    WRITERS[kind](weights(), path := tmp_path / "cut.bin")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    cli("scan", path).assert_refused(path, "cut short")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pt", b"", "empty"),
        ("a.pt", b"some notes on a model", "not a safetensors or torch.save file"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.safetensors", (2**50).to_bytes(8, "little") + b"{}", "header too large"),
        ("a.json", b'{"hidden_size": 8}', "not an index"),
        ("a.json", b'{"weight_map": {"w": "../b.safetensors"}}', "outside its folder"),
    ],
)
def test_a_foreign_file_gets_one_line(cli, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    cli("scan", name).assert_refused(name, cause)


def test_nothing_to_scan_is_not_called_clean(cli, tmp_path):
    cli("scan", "absent.pt").assert_refused("absent.pt", "no such file")
    cli("scan", tmp_path).assert_refused("holds no checkpoint")
    torch.save({"epoch": 3}, tmp_path / "a.pt")
    cli("scan", "a.pt").assert_refused("a.pt", "holds no tensors")
    torch.save({"w": torch.ones(1)}, tmp_path / "a.pt")
    cli("scan", "a.pt", "--ignore", "*").assert_refused("a.pt", "every tensor in it is ignored")


def test_a_file_too_large_for_memory_gets_one_line(cli, tmp_path, monkeypatch):
    def exhaust(*args):
        raise MemoryError

    torch.save(weights(), tmp_path / "m.pt")
    monkeypatch.setattr(torch_file, "read_pickle", exhaust)
    cli("scan", "m.pt").assert_refused("m.pt", "too large for the memory")
    monkeypatch.setattr(torch_file, "MAX_PICKLE_BYTES", 10)
    cli("scan", "m.pt").assert_refused("m.pt", "too large", "in its pickle")


Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "FAST SLOW", module=__name__)


class Slotted:
    __slots__ = ("average",)


class Settings(dict):
    pass


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", ["torch", "legacy", "protocol 5"])
def test_any_object_is_stepped_over_and_the_tensors_in_it_are_found(cli, tmp_path, kind):
    from omegaconf import OmegaConf

    model = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.BatchNorm1d(2))
    model[0].weight.data[0, 0] = model[1].running_var[1] = torch.inf
    slotted = Slotted()
    slotted.average = NAN
    beside = [
        argparse.Namespace(best=float("inf"), mode=Mode.FAST, kinds={int, torch.float16}),
        OmegaConf.create({"a": [1, {"b": "${a}"}]}),
        functools.partial(torch.optim.Adam, lr=0.1),
        np.random.get_state(),
        np.random.default_rng(0),
        [np.float32("nan"), np.array([np.nan]), np.array([None, "a"], dtype=object)],
        [random.getstate(), range(3), Path("a"), bytearray(3), 1j, torch.device("cuda", 7)],
        collections.defaultdict(list, {Mode.SLOW: [], (1, 2): frozenset([3])}),
    ]
    inside = {
        "model": model,
        "pair": Pair(1, NAN),
        "slotted": slotted,
        "settings": Settings(ema=NAN),
        "queue": collections.deque([0, NAN]),
        "marked": NAN.as_subclass(Marked),
    }
    WRITERS[kind]({"beside": beside, **inside}, tmp_path / "m.pt")
    outcome = cli("scan", "m.pt", "--json")
    assert (outcome.json["unchecked"], *counts(outcome)) == (
        {},
        *("model.0.weight", "model.1.running_var", "pair.1", "slotted.average"),
        *("settings.ema", "queue.1", "marked"),
    )


def test_a_module_that_a_pickle_names_is_not_imported(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "their_code.py").write_text("class Config: pass")
    torch.save([__import__("their_code").Config(), NAN], "m.pt")
    del sys.modules["their_code"]
    assert list(counts(cli("scan", "m.pt", "--json"))) == ["1"]
    assert "their_code" not in sys.modules


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_every_dtype_and_layout_are_read(cli, tmp_path):
    layer = torch.nn.Linear(2, 1)
    layer.bias.data[0] = torch.nan
    traced = torch.jit.trace(torch.nn.Sequential(layer), torch.ones(2), check_trace=False)
    traced.save("script.pt")
    assert list(counts(cli("scan", "script.pt", "--json"))) == ["0.bias"]

    dtypes = [torch.float64, torch.bfloat16, torch.float8_e5m2, torch.complex64]
    state = {str(dtype): NAN.to(dtype) for dtype in dtypes}
    state["csr"] = NAN[None].to_sparse_csr()
    state["nested"] = torch.nested.nested_tensor([NAN, NAN[1:]])
    torch.save({**state, "meta": NAN.to("meta"), "vast": NAN.expand(2**40, 2)}, "m.pt")
    outcome = cli("scan", "m.pt", "--json")
    assert counts(outcome) == dict.fromkeys(state, (1, 0, 0, 2.0))
    assert list(outcome.json["unchecked"]) == ["meta", "vast"]


@pytest.mark.parametrize("kind", ["torch", "compressed"])
def test_views_are_counted_exactly_across_pieces(cli, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(stored, "PIECE_BYTES", 64)
    base = torch.arange(7 * 9 * 23.0).reshape(7, 9, 23)
    base[base % 5 == 0] = torch.nan
    views = [
        base,
        base[1::2, :, 3],
        base[:, 2:, ::3].permute(2, 0, 1),
        base[3, :, :20],
        base[0, 0, 5],
    ]
    views += [base.unfold(2, 19, 2), base[2, None, :, 1:].expand(3, 9, 22), base[:, :1, 4:9]]
    WRITERS[kind](views, tmp_path / "m.pt")
    assert counts(cli("scan", "m.pt", "--json")) == {
        str(index): (view.isnan().sum().item(), 0, 0, view.nan_to_num().max().item())
        for index, view in enumerate(views)
    }


def test_a_file_from_a_big_endian_machine_is_read(cli, tmp_path):
    torch.save({"w": torch.from_numpy(NAN.numpy().byteswap())}, "little.pt")
    with zipfile.ZipFile("little.pt") as old, zipfile.ZipFile("big.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, b"big" if name.endswith("byteorder") else old.read(name))
    assert counts(cli("scan", "big.pt", "--json")) == {"w": (1, 0, 0, 2.0)}


@pytest.mark.parametrize("kind", ["torch", "legacy"])
def test_a_changed_byte_never_gives_a_traceback(cli, tmp_path, kind):
    WRITERS[kind]({"w": NAN, "args": argparse.Namespace(a=1)}, path := tmp_path / "m.pt")
    whole, chance = path.read_bytes(), random.Random(0)
    for _ in range(60):
        changed = bytearray(whole)
        changed[chance.randrange(min(len(whole), 500))] = chance.randrange(256)
        path.write_bytes(changed)
        if (outcome := cli("scan", path)).code == 2:
            outcome.assert_refused(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_the_file(tmp_path):
    kinds = ["safetensors", "torch", "legacy"]
    for kind in kinds:
        WRITERS[kind]({"w": torch.ones(4)}, tmp_path / f"small-{kind}")
        WRITERS[kind]({str(i): torch.ones(2**23) for i in range(4)}, tmp_path / f"large-{kind}")
    program = f"""
import re
from pathlib import Path
from amp_guard.checkpoints import scan_checkpoint
for size in "small", "large":
    scan_checkpoint([Path(f"{{size}}-{{kind}}") for kind in {kinds}])
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    small, large = (int(kibibytes) / 1024 for kibibytes in printed.split())
    assert large - small < 32  # MiB: one of the four tensors


def test_a_checkpoint_of_which_nothing_can_be_checked_is_not_clean(cli, tmp_path):
    torch.save({"w": torch.ones(2, device="meta"), "step": torch.tensor(3)}, tmp_path / "meta.pt")
    result = cli("scan", tmp_path / "meta.pt")
    assert result.code == 2 and "no floating-point value could be checked: w is" in result.err

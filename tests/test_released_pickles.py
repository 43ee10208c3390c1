"""What release 0.1.0 pickled still opens, with nothing lost, and works."""

import dataclasses
import io
import json
import math
import pickle
from pathlib import Path

import pytest
import torch

import amp_guard
from amp_guard import Watch
from tests.lightning_support import Lit, loader, trainer
from tests.support import FORWARD, batches

SAMPLES = Path(__file__).parent / "samples" / "pickles-0.1.0"
pytestmark = pytest.mark.usefixtures("sandbox")


def load(name):
    return pickle.loads((SAMPLES / f"{name}.pkl").read_bytes())


class Stored:
    """Stands for any of amp_guard's classes, and holds the state as it was written."""

    def __init__(self, *args):
        self.args = args


class StoredReader(pickle.Unpickler):
    def find_class(self, module, name):
        return Stored if module.startswith("amp_guard") else super().find_class(module, name)


def stored(name):
    return StoredReader(io.BytesIO((SAMPLES / f"{name}.pkl").read_bytes())).load()


def assert_whole(value, written):
    if isinstance(value, Watch):
        # It is stored as a call, whose argument holds its fields.
        assert_whole(value.to_dict(), written.args[0])
    elif isinstance(written, Stored):
        for name, item in vars(written).items():
            assert_whole(getattr(value, name), item)
        if dataclasses.is_dataclass(value):
            # Unpickling skips `__init__`, so a later field with a default factory would be absent.
            assert [f.name for f in dataclasses.fields(value) if not hasattr(value, f.name)] == []
    elif isinstance(written, dict):
        for key, item in written.items():
            assert_whole(value[key], item)
    elif isinstance(written, list | tuple):
        for item, written_item in zip(value, written, strict=True):
            assert_whole(item, written_item)
    else:
        assert value == written or (math.isnan(value) and math.isnan(written))


@pytest.mark.parametrize("name", ["config", "incident", "hit", "tensor_stats", "audit"])
def test_a_record_keeps_every_field(name):
    assert_whole(load(name), stored(name))
    assert_whole(pickle.loads(pickle.dumps(load(name))), stored(name))


def test_the_config_guards_a_run():
    config = load("config")
    watches = [Watch("too_large", match="*.weight", max_gt=10), Watch("spike", action="skip")]
    options = {"skipped_ops": ["log*"], "steps": (0, 1000), "skip_bad_steps": 2, "max_dumps": 0}
    assert config == amp_guard.GuardConfig(level="warn", watch=watches, **options)
    assert amp_guard.GuardConfig(**config.to_dict()) == config

    model = torch.nn.Sequential(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check(config=config) as guard:
        for size in 1.0, 50.0, math.nan:
            optimizer.zero_grad()
            model(torch.full((4,), size)).sum().backward()
            optimizer.step()
    assert (guard.hits[0].name, guard.hits[0].step) == ("0.weight", 1)
    assert guard.metrics()["dropped_steps"] == 1


def test_the_guard_callback_counts_on():
    callback, written = load("numerics_guard"), stored("numerics_guard")
    assert isinstance(callback, amp_guard.NumericsGuard)
    assert_whole(callback.config, written.config)
    counters = {key: value for key, value in written.counters.items() if key != "format"}
    assert counters.items() <= callback.state_dict().items()
    assert counters["dropped_steps"] == 1

    module = Lit()
    trainer(callback).fit(module, loader(batches(3, bad={1: FORWARD})))
    assert callback.state_dict()["dropped_steps"] == 2
    assert amp_guard.all_finite(list(module.parameters()))


def test_the_float32_callback_keeps_its_module():
    callback, dtypes = load("keep_float32_callback"), []
    assert isinstance(callback, amp_guard.KeepFloat32)
    module = Lit()
    module.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    for layer in module.net:
        layer.register_forward_hook(lambda layer, args, output: dtypes.append(output.dtype))
    trainer(callback, precision="bf16-mixed").fit(module, loader(batches(1)))
    assert dtypes == [torch.bfloat16, torch.float32]


def test_the_error_has_its_message_and_incident():
    error = load("error")
    message, incident = stored("error").args
    assert type(error) is amp_guard.NumericsError
    assert str(error) == message
    assert_whole(error.incident, incident)
    assert error.incident == load("incident")


def test_the_incident_can_be_read_and_copied():
    incident = load("incident")
    assert type(incident) is amp_guard.Incident
    assert (incident.op, incident.module, incident.step) == ("mm", "0", 2)
    assert incident.inputs[0].stats.peak == 1000
    assert not incident.outputs[0].stats.finite
    assert dataclasses.replace(incident) == incident
    assert json.loads(json.dumps(dataclasses.asdict(incident)))["true_peak"] == 400_000


def test_the_hit_equals_a_new_one():
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check(watch=[Watch("too_large", match="1.weight", max_gt=10)]) as guard:
        model(torch.tensor([400.0])).sum().backward()
        optimizer.step()
    assert guard.hits == [load("hit")]


def test_the_statistics_print():
    stats = load("tensor_stats")
    assert type(stats) is amp_guard.TensorStats
    assert (stats.finite, stats.peak) == (False, 4)
    assert "nan=1" in str(stats)


def output_in_float16(model):
    with torch.autocast("cpu", torch.float16):
        return model(torch.full((1, 4), 1000.0)).item()


def test_the_kept_model_runs_in_float32_until_its_handle_is_removed():
    model, handle = load("kept_model")
    assert handle.names == ["0", "1"]
    assert output_in_float16(model) == pytest.approx(1562.5)
    amp_guard.keep_float32(model, ["0"]).remove()
    assert output_in_float16(model) == pytest.approx(1562.5)
    handle.remove()
    assert output_in_float16(model) == math.inf


def test_the_audit_prints_saves_and_cures(sandbox):
    result = load("audit")
    assert "mm reaches 400,000" in result.table()
    assert json.loads(result.save(sandbox / "audit.json").read_text()) == result.to_dict()
    assert "400,000" in result.save(sandbox / "audit.html").read_text(encoding="utf-8")

    model, handle = load("kept_model")
    handle.remove()
    amp_guard.keep_float32(model, result.keep_float32)
    assert output_in_float16(model) == pytest.approx(result.float32_loss)

"""Large jobs call `gc.freeze()` after their setup, which hides it from `gc.get_objects()`."""

import functools
import gc
import importlib.util
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from amp_guard.hooks.live_objects import live
from tests import support
from tests.lightning_support import trainer
from tests.support import caught, net


class Wanted:
    pass


HOLDERS = {
    "local": lambda wanted: wanted,
    "containers": lambda wanted: {"a": [({wanted},)]},
    "attribute": lambda wanted: types.SimpleNamespace(inner=wanted),
    "closure": lambda wanted: lambda: wanted,
    "default": lambda wanted: lambda given=wanted: given,
    "class": lambda wanted: type("Child", (type("Base", (), {"inner": wanted}),), {})(),
    "generator": lambda wanted: (each for each in [wanted]),
    "loader": lambda wanted: DataLoader([], collate_fn=functools.partial(print, wanted)),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_object_is_found_once_wherever_the_loop_holds_it(holder):
    held = HOLDERS[holder](Wanted())
    gc.freeze()
    newer = Wanted()
    found = live(Wanted)
    assert len(found) == 2, held
    assert newer in found


def test_a_variable_of_another_module_of_the_users_is_found(monkeypatch):
    monkeypatch.setattr(support, "wanted", Wanted(), raising=False)
    gc.freeze()
    assert live(Wanted) == [support.wanted]


def test_a_trainers_scaler_is_found():
    fitting = trainer(precision="16-mixed")
    gc.freeze()
    assert fitting.precision_plugin.scaler in live(torch.amp.GradScaler)


def test_a_lazy_module_is_not_imported(tmp_path):
    (tmp_path / "lazy.py").write_text("raise AssertionError('imported')")
    spec = importlib.util.spec_from_file_location("lazy", tmp_path / "lazy.py")
    lazy = importlib.util.module_from_spec(spec)
    importlib.util.LazyLoader(spec.loader).exec_module(lazy)
    gc.freeze()
    live(Wanted)
    assert type(lazy) is not types.ModuleType


def test_a_model_that_is_never_called_is_named_and_nothing_is_frozen_or_unfrozen(sandbox):
    model = nn.Sequential(net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    gc.freeze()
    newer = Wanted()
    with caught() as info:
        bias = model[0].last.bias
        (bias - bias.detach()).sqrt().sum().backward()
        optimizer.step()
    assert info.value.incident.harmed_names == ["0.last.bias.grad"]
    listed = set(map(id, gc.get_objects()))
    assert id(newer) in listed
    assert id(model) not in listed

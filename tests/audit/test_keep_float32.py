import copy
import inspect
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from amp_guard import keep_float32


class Scores(nn.Module):
    """Overflows float16 inside, and gives a small output."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        nn.init.constant_(self.proj.weight, 100.0)

    def forward(self, x, *, gain=1.0):
        q = self.proj(x)
        return (q @ q.T).softmax(-1) @ x * gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        nn.init.constant_(self.first.weight, 1.0)
        self.blocks = nn.ModuleList([Scores(), Scores()])
        self.last = nn.Linear(4, 2)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x, gain=1.0)
        return self.last(x)


X = torch.ones(3, 4)


def half(model, *args, **kwargs):
    with torch.autocast("cpu", torch.float16):
        return model(*(args or (X,)), **kwargs)


def cured(model):
    return bool(half(model).isfinite().all())


@pytest.mark.parametrize("names", ["blocks", "blocks.*", ["blocks.0", "blocks.1"], "", "blocks.?"])
def test_it_cures_until_it_is_removed(names):
    model = Net()
    keys = list(model.state_dict())
    assert not cured(model)
    handle = keep_float32(model, names)
    assert cured(model)
    assert list(model.state_dict()) == keys
    handle.remove()
    assert not cured(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_output_stays_float32_and_the_rest_stays_low():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    nn.init.constant_(model[0].weight, 703.0)
    keep_float32(model, [0])
    assert half(model[0], torch.tensor([100.0]).half()).item() == 70_300
    assert half(model, torch.ones(1)).dtype == torch.float16


def test_it_changes_nothing_in_float32_or_float64():
    for dtype in (torch.float32, torch.float64):
        model = Net().to(dtype)
        before = model(X.to(dtype))
        keep_float32(model, "*")
        assert torch.equal(model(X.to(dtype)), before)


def test_a_wrong_name_is_refused_with_the_nearest_and_nothing_is_applied():
    model = Net()
    with pytest.raises(ValueError, match=r"'block.1' matches no module of Net.*'blocks.1'"):
        keep_float32(model, ["blocks.0", "block.1"])
    assert "forward" not in vars(model.blocks[0])
    with pytest.raises(ValueError, match="not a Scores"):
        keep_float32(model, [model.blocks[0]])
    with pytest.raises(TypeError, match="not a str"):
        keep_float32("blocks.0", model)


def test_a_shared_module_answers_to_each_of_its_names():
    layer = nn.Linear(4, 4)
    model = nn.Sequential(layer, layer)
    keep_float32(model, "1")
    assert half(model).dtype == torch.float32


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_handles_are_removed_in_any_order(order):
    model = Net()
    handles = [keep_float32(model, "blocks"), keep_float32(model, "blocks.*")]
    handles[order[0]].remove()
    handles[order[0]].remove()
    assert cured(model)
    handles[order[1]].remove()
    assert not cured(model)


def test_another_librarys_forward_is_kept_below_and_above():
    layer = nn.Linear(4, 4)
    below = layer.forward = lambda x: nn.Linear.forward(layer, x)
    with keep_float32(layer, ""):
        assert half(layer).dtype == torch.float32
    assert layer.forward is below
    with keep_float32(layer, ""):
        ours = layer.forward
        layer.forward = lambda x: ours(x)
    assert half(layer).dtype == torch.float16


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_kept_and_uses_its_own_weights(clone):
    model = nn.Sequential(nn.Linear(4, 4, bias=False))
    handle = keep_float32(model, "0")
    twin = clone(model)
    nn.init.constant_(twin[0].weight, 20_000.0)
    handle.remove()
    assert half(twin).unique().tolist() == [80_000]
    assert half(model).dtype == torch.float16


Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Box:
    value: torch.Tensor


@pytest.mark.parametrize("compiled", [False, True])
def test_nested_inputs_are_widened_and_the_callers_containers_still_work(compiled):
    class Reader(nn.Module):
        def forward(self, pair, *, box, cache):
            cache["seen"].append(pair.a is box.value)
            return [t.dtype for t in (*pair, box.value, cache["old"])]

    reader, low = Reader(), X.half()
    keep_float32(reader, "")
    cache = {"old": low, "pair": (low, None), "seen": []}
    run = torch.compile(reader, backend="eager", fullgraph=True) if compiled else reader
    dtypes = half(run, Pair(low, X.long()), box=Box(low), cache=cache)
    assert dtypes == [torch.float32, torch.int64, torch.float32, torch.float32]
    assert cache["old"] is low and cache["seen"] == [True]
    assert list(inspect.signature(reader.forward).parameters) == ["pair", "box", "cache"]


def test_an_exception_leaves_autocast_and_the_weights_as_they_were():
    layer = nn.Linear(4, 4).half()
    weight = layer.weight
    keep_float32(layer, "")
    with torch.autocast("cpu", torch.float16):
        with pytest.raises(RuntimeError, match="shapes"):
            layer(torch.ones(3, 5))
        assert torch.is_autocast_enabled("cpu")
    assert layer.weight is weight


@pytest.mark.parametrize("compiled", [False, True])
def test_a_half_model_computes_wide_and_hands_on_half(compiled):
    model = nn.Sequential(Net(), nn.BatchNorm1d(2)).half()
    assert not model[0](X.half()).isfinite().all()
    keep_float32(model, ["0.blocks", "1"])
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    output = run(X.half())
    output.sum().backward()
    assert output.dtype == torch.float16 and output.isfinite().all()
    assert all(p.dtype == p.grad.dtype == torch.float16 for p in model.parameters())
    assert model[1].running_mean.dtype == torch.float16 and model[1].running_mean.any()


@pytest.mark.parametrize("names", ["blocks", ""])
def test_compiled_code_follows_it_without_a_graph_break(names):
    torch.compiler.reset()
    compiled = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    assert not cured(compiled)
    with keep_float32(compiled, names):
        assert cured(compiled)
    assert not cured(compiled)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_float32(reentrant):
    model = Net()
    keep_float32(model, "blocks")
    half(model).sum().backward()
    expected = model.first.weight.grad.clone()
    model.zero_grad()
    half(checkpoint, model, X.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert torch.equal(model.first.weight.grad, expected)


def test_under_ddp_names_have_no_prefix(process_group):
    model = nn.parallel.DistributedDataParallel(Net())
    keep_float32(model, "blocks.*")
    half(model).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())

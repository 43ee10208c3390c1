"""What the loop does on purpose is neither dropped nor undone."""

import contextlib
import copy
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import amp_guard
from amp_guard.measure import defer_on_cpu
from tests.recovery.runs import batches, guard, net, remedies, train, went_back_to
from tests.support import assert_same


def load(model):
    model.load_state_dict(net(seed=1, norm=False).state_dict())


def copy_large_weights(model):
    for weight, other in zip(model.parameters(), net(seed=1).parameters(), strict=True):
        weight.data.copy_(other * (60 if weight is model[0].weight else 1))


def new_mask(model):
    model[0].weight_mask[:8] = 0


SURGERY = {
    "zeros": lambda model: [nn.init.zeros_(each) for each in model[3].parameters()],
    "normal": lambda model: nn.init.normal_(model[3].weight),
    "by hand": lambda model: setattr(model[3].weight, "data", torch.rand(1, 16)),
    "shrink": lambda model: [each.data.mul_(0.5) for each in model.parameters()],
    "load": load,
    "large weights": copy_large_weights,
    "prune": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
    "mask": new_mask,
}


def operate(name, guarded, damaged_at=None, steps=60):
    model = net(norm=False)
    if name in ("prune", "mask"):
        prune.l1_unstructured(model[0], "weight", 0.1)

    def before(step):
        if step == 41:
            SURGERY[name](model)
        if step == damaged_at:
            model[1].bias.data[0] = math.inf

    with guarded:
        train(model, batches(steps), torch.optim.Adam(model.parameters(), 0.01), before=before)
    return model


@pytest.mark.parametrize("name", SURGERY)
def test_surgery_is_left_alone(name):
    model = operate(name, guarded := guard())
    assert not guarded.incidents
    assert_same(model.state_dict(), operate(name, contextlib.nullcontext()).state_dict())


@pytest.mark.parametrize("name", SURGERY)
def test_a_rollback_does_not_go_back_past_it(name):
    operate(name, guarded := guard(), damaged_at=42, steps=46)
    assert remedies(guarded) == [(42, "rollback")]
    assert went_back_to(guarded.incidents[0]) == 41


@pytest.mark.parametrize("name", ["load", "zeros", "prune"])
def test_with_damage_in_the_same_step_there_is_nothing_to_go_back_to(name):
    with pytest.raises(amp_guard.NumericsError, match=r"no\s+good\s+snapshot"):
        operate(name, guard(), damaged_at=41)


def in_two_blocks(between, damaged_at=44):
    model, data = net(norm=False), batches(48)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def damage(step):
        if step + 40 == damaged_at:
            model[1].bias.data[0] = math.inf

    with guard(snapshot_every=30):
        train(model, data[:40], optimizer)
    between(model, optimizer)
    dtype = model[0].weight.dtype
    model.register_forward_pre_hook(lambda module, args: args[0].to(dtype))
    with guard(snapshot_every=30) as guarded:
        train(model, data[40:], optimizer, before=damage)
    assert remedies(guarded) == [(damaged_at, "rollback")]
    return went_back_to(guarded.incidents[0])


@pytest.mark.parametrize("name", ["by hand", "large weights"])
def test_a_write_between_two_blocks_is_no_spike(name):
    model, guarded = net(norm=False), amp_guard.check(spikes=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2):
        with guarded:
            train(model, batches(40), optimizer)
        SURGERY[name](model)
    assert not guarded.incidents


def reload_state(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def to_float64(model, optimizer):
    model.double()
    optimizer.state.clear()


@pytest.mark.parametrize("path", [contextlib.nullcontext, defer_on_cpu])
@pytest.mark.parametrize("name", ["zeros", "by hand", "shrink", "load", "large weights"])
def test_a_rollback_does_not_go_back_past_a_write_between_two_blocks(name, path):
    with path():
        assert in_two_blocks(lambda model, optimizer: SURGERY[name](model)) == 40


@pytest.mark.parametrize("change", [reload_state, to_float64])
def test_nor_past_a_new_optimizer_state_or_dtype(change):
    assert in_two_blocks(change) == 40


def test_with_no_write_between_two_blocks_the_snapshots_stay():
    assert in_two_blocks(lambda model, optimizer: None) == 30


def test_damage_between_two_blocks_is_rolled_back():
    model = net(norm=False)
    optimizer, guarded = torch.optim.Adam(model.parameters()), guard(snapshot_every=30)
    for damaged in False, True:
        if damaged:
            model[1].bias.data[0] = math.nan
        with guarded:
            train(model, batches(40), optimizer)
    assert remedies(guarded) == [(40, "rollback")]


def test_running_statistics_leave_the_snapshots_good():
    model = net()

    def damage(step):
        if step == 102:
            model[3].bias.data[0] = math.inf

    with guard(snapshot_every=30) as guarded:
        train(model, batches(104), torch.optim.Adam(model.parameters()), before=damage)
    [incident] = guarded.incidents
    assert (went_back_to(incident), incident.cause) == (90, "bad_state")
    assert incident.frame.function.endswith("damage")


def test_a_write_on_every_step_leaves_the_snapshots_good():
    model = net(norm=False)

    def clip_and_damage(step):
        for weight in model.parameters():
            weight.data.clamp_(-2, 2)
        if step == 30:
            model[3].bias.data[0] = math.nan

    with guard() as guarded:
        train(model, batches(34), torch.optim.Adam(model.parameters()), before=clip_and_damage)
    assert remedies(guarded) == [(30, "rollback")]
    assert 20 <= went_back_to(guarded.incidents[0]) < 29


@pytest.mark.parametrize("reward", [1.0, 100.0])
@pytest.mark.parametrize("with_critic", [False, True])
def test_rare_rewards_are_trained_on(reward, with_critic):
    def learn(block):
        torch.manual_seed(0)
        agent = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 9))
        optimizer = torch.optim.Adam(agent.parameters(), 0.003)
        with block:
            for step in range(90):
                logits, value = agent(torch.randn(16, 8)).split(8, 1)
                choice = torch.distributions.Categorical(logits=logits)
                paid = reward * F.one_hot(torch.tensor(3), 16) * (step % 30 == 9)
                gain = paid - value[:, 0] * with_critic
                loss = gain.square().mean() / 2 * with_critic - 0.001 * choice.entropy().mean()
                optimizer.zero_grad()
                (loss - (choice.log_prob(choice.sample()) * gain.detach()).mean()).backward()
                optimizer.step()
        return agent.state_dict()

    assert_same(learn(guarded := guard()), learn(contextlib.nullcontext()))
    assert not guarded.incidents


def ruin_with_average(update):
    model = net(norm=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def before(step):
        with torch.no_grad():
            update(model)
        if step == 30:
            optimizer.state[model[3].weight]["exp_avg"].fill_(1e8)

    with guard() as guarded:
        train(model, batches(40), optimizer, before=before)
    assert [each.remedy for each in guarded.incidents] == ["rollback"]
    return " ".join(guarded.incidents[0].state)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("style", ["parameters", "state_dict", "clones", "AveragedModel"])
def test_an_average_is_rolled_back_with_the_weights(style, is_frozen):
    shadow = copy.deepcopy(net(norm=False)).requires_grad_(False)
    clones = [each.clone() for each in shadow.parameters()]
    averaged = torch.optim.swa_utils.AveragedModel(shadow)
    tensors = {
        "parameters": shadow.parameters,
        "state_dict": lambda: shadow.state_dict().values(),
        "clones": lambda: clones,
        "AveragedModel": averaged.parameters,
    }[style]

    def update(model):
        if style == "AveragedModel":
            return averaged.update_parameters(model)
        for old, new in zip(tensors(), model.parameters(), strict=True):
            old.lerp_(new, 0.1)

    if is_frozen:
        gc.freeze()
    assert "still damaged" not in ruin_with_average(update)
    assert max(each.abs().max() for each in tensors()) < 10


def test_an_average_that_is_made_anew_on_each_step_is_named():
    shadow = {name: 0.0 for name, _ in net(norm=False).named_parameters()}

    def update(model):
        shadow.update({k: 0.9 * shadow[k] + 0.1 * p for k, p in model.named_parameters()})

    assert "still damaged: `shadow['3.weight']`" in ruin_with_average(update)


def test_no_rollback_is_made_for_a_frozen_weight():
    model = net(norm=False)
    model[0].requires_grad_(False)

    def before(step):
        if step == 20:
            model[0].weight[0, 0] = math.nan
            before.weights = copy.deepcopy(model[3].state_dict())

    with pytest.raises(amp_guard.NumericsError, match=r"no snapshot holds 0\.weight"), guard() as g:
        train(model, batches(30), torch.optim.Adam(model.parameters()), before=before)
    assert remedies(g) == [(20, None)]
    assert_same(model[3].state_dict(), before.weights)


def test_no_rollback_is_made_where_the_old_weights_fail_too():
    model = net(norm=False)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(amp_guard.NumericsError), guard(recover=5) as guarded:
        for step, (x, y) in enumerate(batches(30)):
            optimizer.zero_grad()
            (F.mse_loss(model(x), y) / (step < 20)).backward()
            optimizer.step()
    assert [each.remedy for each in guarded.incidents] == [*["skip"] * 5, None]


def test_a_rare_large_reward_in_a_replay_buffer_is_trained_on():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    states, rewards = torch.randn(500, 4), torch.zeros(500, 1)
    rewards[[5, 300]] = 500
    with guard() as guarded:
        for _ in range(120):
            rows = torch.randint(500, (16,))
            optimizer.zero_grad()
            F.mse_loss(model(states[rows]), rewards[rows]).backward()
            optimizer.step()
    assert not guarded.incidents

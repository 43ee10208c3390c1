import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import amp_guard
from tests.support import BACKWARD, FORWARD, assert_same, batches, caught, line_of, net, train


def gan(data, scaled=False):
    generator, critic = net(norm=True), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    for_generator, for_critic = (torch.optim.Adam(m.parameters()) for m in (generator, critic))
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0, enabled=scaled)
    for noise, real in data:
        fake = generator(noise)
        for_critic.zero_grad()
        scaler.scale(F.softplus(critic(fake.detach())).mean() - critic(real).mean()).backward()
        scaler.step(for_critic)
        for_generator.zero_grad()
        scaler.scale(F.softplus(-critic(fake)).mean()).backward()
        scaler.step(for_generator)
        scaler.update()
    return generator.state_dict(), critic.state_dict()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_gan(depth, scaled):
    with amp_guard.check(depth=depth):
        guarded = gan(batches(), scaled)
    assert_same(guarded, gan(batches(), scaled))
    for fault, step, line in [(FORWARD, 4, "log"), (BACKWARD, 5, "pole")]:
        with caught(depth=depth) as info:
            gan(batches(bad={2: fault}), scaled)
        assert (info.value.incident.step, line_of(info.value.incident)) == (step, line)


def test_an_ema_copy_made_inside_the_block_carries_nothing_of_the_guard(depth):
    model = net(norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with caught(depth=depth) as info:
        average = torch.optim.swa_utils.AveragedModel(model)
        for batch in batches():
            train(model, [batch], optimizer)
            average.update_parameters(model)
        with torch.no_grad():
            average.eval()(batches(1, {0: FORWARD})[0][0])
    assert (info.value.incident.step, info.value.incident.module) == (6, "module")
    assert vars(average.module).keys() == vars(copy.deepcopy(net(norm=True))).keys()


def test_frozen_and_tied_weights(depth):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False), net())
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    with caught(depth=depth) as info:
        train(model, batches(bad={2: BACKWARD}))
    assert (info.value.incident.module, info.value.incident.harmed_names) == (
        "2.root",
        ["0.weight.grad"],
    )


def test_a_frozen_parameter_that_the_model_spoils(depth):
    class Centred(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)

        def forward(self, x):
            out = super().forward(x - self.centre)
            self.centre.lerp_(x[x[:, 0] > -5].mean(0), 0.1)  # here
            return out

    data = batches()
    data[2][0].fill_(-9)
    with caught(depth=depth) as info:
        train(Centred(), data)
    found = info.value.incident
    assert (found.step, found.op, found.harmed_names) == (2, "mean", ["centre"])


def test_sparse_embeddings(depth):
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True, padding_idx=None))
    nn.init.zeros_(model[0].weight[7])
    optimizer = torch.optim.SparseAdam(model.parameters())
    with caught(depth=depth) as info:
        for ids in ([1, 2, 2], [3], [7, 1]):
            optimizer.zero_grad()
            model(torch.tensor(ids)).square().sum(1).sqrt().sum().backward()  # here
            optimizer.step()
    found = info.value.incident
    assert (found.step, line_of(found), found.harmed[0].layout) == (2, "here", "sparse_coo")


def lbfgs(data):
    model = net()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for x, y in data:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        optimizer.step(closure)
    return model.state_dict()


def test_lbfgs(depth):
    with amp_guard.check(depth=depth):
        guarded = lbfgs(batches(3))
    assert_same(guarded, lbfgs(batches(3)))
    with caught(depth=depth) as info:
        lbfgs(batches(3, {2: BACKWARD}))
    assert (info.value.incident.step, info.value.incident.op) == (2, "sqrt")
    data = batches(3, {1: FORWARD})
    with amp_guard.check(depth=depth, skip_bad_steps=1):
        skipped = lbfgs(data)
    assert_same(skipped, lbfgs(data[::2]))


class Logs(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        cleaned = torch.zeros(8, 2).log().clamp_min(0)
        return torch.rand(8, 4) / (index != 4), cleaned


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_data_loader_workers(workers, depth):
    with caught(depth=depth) as info:
        train(net(), DataLoader(Logs(), batch_size=None, num_workers=workers))
    traced = depth == "op" and not workers
    assert info.value.incident.step == 4
    assert info.value.incident.cause == ("divide_by_zero" if traced else "bad_input")


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_a_thread_without_a_guard_is_left_alone_and_that_is_said(depth):
    notice = pytest.warns(amp_guard.GuardWarning, match="thread that has no guard")
    with notice, amp_guard.check(depth=depth) as guard:
        losses = in_thread(lambda: train(net(), batches(2, {1: FORWARD})))
    assert (guard.incidents, len(losses)) == ([], 2)


def test_each_thread_has_its_own_guard(depth):
    def other():
        with caught(depth=depth) as info:
            train(net(), batches(bad={1: BACKWARD}))
        return info.value.incident.op

    with caught(depth=depth) as info:
        theirs = in_thread(other)
        train(net(), batches(bad={3: FORWARD}))
    assert (theirs, info.value.incident.op, info.value.incident.step) == ("sqrt", "log", 3)


def per_sample(data):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def loss(weights, x, y):
        return F.mse_loss(torch.func.functional_call(model, weights, x[None]), y[None])

    for x, y in data:
        weights = {name: p.detach() for name, p in model.named_parameters()}
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name].mean(0)
        optimizer.step()
    return model.state_dict()


def test_torch_func(depth):
    with pytest.warns(amp_guard.GuardWarning, match="torch.func"), amp_guard.check(depth=depth):
        guarded = per_sample(batches(3))
    assert_same(guarded, per_sample(batches(3)))
    with caught(depth=depth) as info:
        per_sample(batches(3, {2: BACKWARD}))
    found = info.value.incident
    assert (found.step, found.harmed_names) == (2, ["first.weight.grad"])
    assert found.op == "sqrt" if depth == "op" else "torch.func" in found.notes[0]


def test_lazy_modules(depth):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    data = batches()
    data[3][0][0] = torch.nan
    with caught(depth=depth) as info:
        train(model, data)
    assert (info.value.incident.step, info.value.incident.cause) == (3, "bad_input")


def test_a_teacher_s_bad_output_drops_the_student_s_step():
    teacher, student = net(1).eval(), nn.Linear(4, 2)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.01)
    with amp_guard.check(skip_bad_steps=1) as guard:
        for x, _ in batches(bad={2: FORWARD}):
            with torch.no_grad():
                target = teacher(x)
            train(student, [(x, target)], optimizer)
    assert [(found.step, found.op, found.skipped) for found in guard.incidents] == [
        (2, "log", True)
    ]


def test_the_user_s_own_modes_keep_working(depth):
    from torch.utils.flop_counter import FlopCounterMode

    def flops(guard):
        with guard, torch.device("cpu"), FlopCounterMode(display=False) as counter:
            train(net(norm=True), batches(2))
        return counter.get_total_flops()

    assert flops(amp_guard.check(depth=depth)) == flops(amp_guard.check(enabled=False)) > 0

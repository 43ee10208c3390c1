"""A replay is the step as it ran, so it finds a fault that depends on more than the tensors."""

import argparse
import contextlib
import dataclasses
import enum
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call

import amp_guard

pytestmark = pytest.mark.usefixtures("sandbox")
GLOBAL_GENERATOR = torch.Generator()


def incident_of(model, loss_of, steps=300):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with pytest.raises(amp_guard.NumericsError) as caught, amp_guard.check():
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(step).backward()
            optimizer.step()
    return caught.value.incident


class Dividing(nn.Linear):
    """It divides by what it draws, which is zero once in 40 times."""

    def __init__(self, draw, **attributes):
        super().__init__(3, 1)
        self.draw = draw
        vars(self).update(attributes)

    def forward(self, x, given=None):
        return super().forward(x) / torch.tensor(float(self.draw(self, given)))


def from_torch(generator):
    return torch.randint(40, (), generator=generator)


DRAWS = {
    "attribute": lambda model, given: from_torch(model.torch),
    "argument": lambda model, given: from_torch(given),
    "global": lambda model, given: from_torch(GLOBAL_GENERATOR),
    "numpy's own": lambda model, given: model.numpy.integers(40),
    "python's own": lambda model, given: model.python.randrange(40),
    "numpy's global": lambda model, given: np.random.randint(40),
    "python's global": lambda model, given: random.randrange(40),
}


@pytest.mark.parametrize("source", DRAWS)
def test_each_generator_is_rewound(source):
    for seed in (GLOBAL_GENERATOR.manual_seed, np.random.seed, random.seed):
        seed(3)
    own = {"numpy": np.random.default_rng(1), "python": random.Random(1)}
    model = Dividing(DRAWS[source], torch=torch.Generator().manual_seed(1), **own)
    given = torch.Generator().manual_seed(2)
    assert incident_of(model, lambda step: model(torch.ones(2, 3), given).sum()).op == "div"


@pytest.mark.parametrize("kind", ["closure", "method", "object"])
def test_so_is_one_that_an_argument_leads_to(kind):
    generator = random.Random(1)
    given, draw = {
        "closure": (lambda: generator.randrange(40), lambda _, given: given()),
        "method": (generator.getrandbits, lambda _, given: given(5)),
        "object": (Config(generator), lambda _, given: given.gain.randrange(40)),
    }[kind]
    model = Dividing(draw)
    assert incident_of(model, lambda step: model(torch.ones(2, 3), given).sum()).op == "div"


def test_the_default_dtype_is_that_of_the_call():
    class Noisy(nn.Linear):
        def forward(self, x):
            return (super().forward(x + torch.randn(x.shape)) - 50).log()

    model = Noisy(3, 1).double()

    def loss_of(step):
        torch.set_default_dtype(torch.float64)
        try:
            return model(torch.ones(2, 3, dtype=torch.float32)).sum()
        finally:
            torch.set_default_dtype(torch.float32)

    assert incident_of(model, loss_of).op == "log"
    assert torch.get_default_dtype() == torch.float32


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.temperature, self.offset = 1.0, torch.ones(())

    def forward(self, x):
        return super().forward(x) / self.temperature + self.offset.log()


def test_the_weights_of_a_functional_call_are_replayed():
    model = Scaled()

    def loss_of(step):
        fast = {name: weight * 0 + 1e37 for name, weight in model.named_parameters()}
        return functional_call(model, fast if step == 2 else {}, torch.full((2, 3), 1e4)).sum()

    incident = incident_of(model, loss_of)
    assert (incident.step, incident.op, incident.cause) == (2, "addmm", "overflow")


@pytest.mark.parametrize("layers", [1, 40])
@pytest.mark.parametrize(
    ("name", "bad", "op"), [("temperature", 0.0, "div"), ("offset", torch.tensor(-1.0), "log")]
)
def test_an_attribute_has_the_value_that_each_call_saw(layers, name, bad, op):
    model = nn.Sequential(*(Scaled() for _ in range(layers)))
    usual = getattr(model[-1], name)

    def loss_of(step):
        setattr(model[-1], name, bad if step == 70 else usual * 2)
        first = model(torch.ones(2, 3))
        setattr(model[-1], name, usual)
        return (first + model(torch.ones(2, 3))).mean()

    incident = incident_of(model, loss_of)
    assert (incident.step, incident.op, incident.module) == (70, op, str(layers - 1))
    assert getattr(model[-1], name) is usual


class Mode(enum.Enum):
    OFF, ON = 0, 1


@dataclasses.dataclass
class Config:
    gain: float = 1.0


class PlainConfig:
    def __init__(self):
        self.gain, self.vocabulary = 1.0, dict.fromkeys(range(1000))


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.mode, self.active, self.scaling = Mode.ON, ["a"], {"a": 1.0}
        self.config, self.args = Config(), argparse.Namespace(gain=1.0, sizes=[3, 3])
        self.plain = PlainConfig()
        # A hook that shares a container with the module must still reach it in a replay.
        self.scratch = scratch = []
        self.register_forward_pre_hook(lambda module, args: scratch.append(1.0))

    def forward(self, x):
        gains = self.mode.value, len(self.active), self.scaling["a"], self.scratch.pop()
        gains += (self.plain.gain,)
        return super().forward(x) / (math.prod(gains) * self.config.gain * self.args.gain)


SETTINGS = {
    "enum": lambda module, value: setattr(module, "mode", Mode(bool(value))),
    "list": lambda module, value: setattr(module, "active", ["a"] * value),
    "dict": lambda module, value: module.scaling.update(a=value),
    "dataclass": lambda module, value: setattr(module.config, "gain", value),
    "object": lambda module, value: setattr(module.plain, "gain", value),
    "namespace": lambda module, value: setattr(module.args, "gain", value),
}


@pytest.mark.parametrize(
    ("setting", "layers"), [*((name, 1) for name in SETTINGS), ("dict", 20), ("namespace", 20)]
)
def test_so_has_a_setting_in_an_enum_a_container_or_a_configuration(setting, layers):
    model, put = nn.Sequential(*(Configured() for _ in range(layers))), SETTINGS[setting]

    def loss_of(step):
        put(model[-1], 0 if step == 20 else 2)
        first = model(torch.ones(2, 3))
        put(model[-1], 1)
        return (first + model(torch.ones(2, 3))).mean()

    incident = incident_of(model, loss_of)
    assert (incident.step, incident.op, incident.module) == (20, "div", str(layers - 1))
    assert model(torch.ones(2, 3)).isfinite().all()


def test_so_has_an_attribute_that_holds_a_function():
    class Switched(nn.Linear):
        def forward(self, x):
            return super().forward(self.act(x))

    model = Switched(3, 1)

    def loss_of(step):
        model.act = torch.log
        first = model(torch.full((2, 3), 2.5 - step))
        model.act = lambda x: x.sqrt()
        return (first + model(torch.ones(2, 3))).mean()

    incident = incident_of(model, loss_of)
    assert (incident.step, incident.op) == (3, "log")


CALLS_LEFT = 0


@pytest.mark.parametrize("layers", [1, 30])
def test_and_a_global_that_the_model_counts_down(layers):
    class Counting(nn.Linear):
        def forward(self, x):
            global CALLS_LEFT
            CALLS_LEFT -= 1
            return super().forward(x) / CALLS_LEFT

    global CALLS_LEFT
    CALLS_LEFT = 21
    model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers)), Counting(3, 1))
    incident = incident_of(model, lambda step: model(torch.ones(2, 3)).sum())
    assert (incident.step, incident.op, CALLS_LEFT) == (20, "div", 0)


def test_a_weight_written_between_two_autocast_regions_is_cast_again():
    model = nn.Linear(3, 3)

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            first = model(torch.ones(2, 3)).float().sum()
        if step == 2:
            model.weight.data.fill_(3e4)
        with torch.autocast("cpu", torch.float16):
            return first + model(torch.ones(2, 3)).float().sum()

    assert incident_of(model, loss_of).op == "addmm"


def test_a_replay_leaves_the_loops_own_cached_casts_alone():
    def train(guard):
        torch.manual_seed(0)
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with guard, torch.autocast("cpu", torch.bfloat16):
            for _ in range(4):
                optimizer.zero_grad()
                model(torch.ones(2, 3)).float().square().mean().backward()
                optimizer.step()
        return model.weight

    assert torch.equal(train(amp_guard.check(audit_steps=[1])), train(contextlib.nullcontext()))


class Neighbours(nn.Linear):
    """Distances, with a meant infinity on the diagonal."""

    log = None

    def forward(self, x):
        if self.log is not None:
            self.log.write("call\n")
        z = super().forward(x)
        return (z[:, None] - z).square().sum(-1).fill_diagonal_(torch.inf)


def test_a_meant_infinity_is_learnt_once_and_hooks_see_each_batch_once(sandbox, capsys):
    model, seen = Neighbours(3, 3), []
    with open("hook.txt", "w") as file, amp_guard.check(), torch.no_grad():
        model.register_forward_hook(lambda *call: seen.append(1))
        model.register_forward_hook(lambda *call: file.write("x") and None)
        model.register_forward_pre_hook(lambda *call: print("call"))
        for x in torch.randn(50, 4, 3):
            model(x).argmin(1)
    assert len(seen) == len((sandbox / "hook.txt").read_text()) == 50
    # One replay, of the calls whose outputs were waiting to be judged.
    assert 50 < capsys.readouterr().out.count("call") <= 50 + 12


def test_an_overflow_beside_a_meant_infinity_is_still_found():
    model = Neighbours(3, 3)
    with pytest.raises(amp_guard.NumericsError) as caught, amp_guard.check(), torch.no_grad():
        for number, x in enumerate(torch.randn(50, 4, 3)):
            model(x * (1e25 if number == 30 else 1)).argmin(1)
    assert caught.value.incident.cause == "overflow"


def test_a_model_that_writes_a_file_is_not_run_again_for_an_infinity(sandbox):
    model = Neighbours(3, 3)
    notice = pytest.warns(amp_guard.GuardWarning, match="taken to be meant")
    with open("log.txt", "w") as model.log, notice, amp_guard.check(), torch.no_grad():
        for x in torch.randn(20, 4, 3):
            model(x).argmin(1)
    assert (sandbox / "log.txt").read_text().count("call") == 20

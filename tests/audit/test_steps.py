"""`audit_steps` in whole runs: it leaves no trace, and says what it could not audit."""

import array
import contextlib
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import amp_guard
from amp_guard.cli import main
from tests.audit.timed import Denoiser, samples
from tests.support import FORWARD, assert_same, batches, line_of, net, train

pytestmark = pytest.mark.usefixtures("sandbox")
BF16 = torch.bfloat16


class Noise:
    def __init__(self):
        self.numpy, self.python, self.draws = np.random.default_rng(0), random.Random(0), 0

    def draw(self):
        self.draws += 1
        return self.numpy.random() + self.python.random() + 1 / self.draws


class Busy(nn.Module):
    """It draws from every generator, and changes every kind of state."""

    def __init__(self):
        super().__init__()
        self.denoiser, self.norm, self.head = Denoiser(), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.register_buffer("seen", torch.tensor(4096.0, dtype=BF16))
        self.generator, self.calls, self.history = torch.Generator().manual_seed(0), 0, []
        self.noise = Noise()

    def forward(self, x, t):
        self.calls += 1
        self.seen += len(x)
        x = x + torch.randn(x.shape, generator=self.generator) + random.random() + np.random.rand()
        x = x + self.noise.draw()
        x = checkpoint(self.denoiser, F.dropout(self.norm(x), 0.1), t, use_reentrant=False)
        self.history.append(x.sum().item())
        y = self.head(x) + 20
        return ((y * y).mean(0) - y.mean(0) ** 2).float()


def busy_run(guard):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    model, total = Busy(), torch.zeros(())
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 64.0)
    features = []
    model.head.register_forward_hook(lambda _, args, out: features.append(out.detach()))
    with guard as entered:
        for number, (x, t) in enumerate(samples(6), 1):
            with torch.autocast("cpu", BF16):
                loss = F.mse_loss(model(x + torch.randn_like(x), t), torch.ones(4))
            scaler.scale(loss).backward()
            total += loss.detach()
            if number % 2 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    tensors = model.state_dict(), optimizer.state_dict()["state"], total
    drawn = torch.get_rng_state(), model.generator.get_state(), random.random(), np.random.rand()
    return entered, (tensors, drawn, model.calls, model.history, features)


@pytest.mark.parametrize("depth", ["step", "op"])
def test_an_audit_with_findings_leaves_no_trace(depth):
    guard, audited = busy_run(amp_guard.check(audit_steps=[0, 1], depth=depth))
    assert_same(audited, busy_run(contextlib.nullcontext())[1])
    found = sorted(alert.cause for alert in guard.alerts)
    assert found == ["cancellation", "collapsed_positions", "stalled_sum"]


def denoise(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x, t in data:
        with torch.autocast("cpu", BF16):
            loss = F.mse_loss(model(x, t).float(), x)
        loss.backward()
        optimizer.step()
        model.zero_grad()


def test_the_printed_fix_cures_the_run(caplog):
    model = Denoiser()
    with amp_guard.check(audit_steps=1) as guard:
        denoise(model, samples(2))
    (alert,) = guard.alerts
    assert (alert.step, alert.harm, alert.module, line_of(alert)) == (1, "alert", "clock", "angles")
    exec(alert.advice[1].strip(), {"amp_guard": amp_guard, "model": model})
    with amp_guard.check(audit_steps=3) as guard:
        denoise(model, samples(2))
    assert guard.alerts == []
    assert "amp_guard: step 3 was audited: 0 findings" in caplog.messages


def test_a_finding_stops_the_run_before_its_update_if_asked():
    model = Denoiser()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    with (
        pytest.raises(amp_guard.NumericsError, match="positions fall together in bfloat16"),
        amp_guard.check(audit_steps=0, alerts="raise"),
    ):
        denoise(model, samples(2))
    assert_same(model.state_dict(), weights)


def test_an_update_by_hand_is_audited():
    model = Denoiser()

    @torch.no_grad()
    def update():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad

    with amp_guard.check(audit_steps=1) as guard:
        for x, t in samples(2):
            with torch.autocast("cpu", BF16):
                F.mse_loss(model(x, t).float(), x).backward()
            update()
    assert [line_of(alert) for alert in guard.alerts] == ["angles"]


def test_a_sum_that_the_loop_keeps_after_its_update_is_audited():
    model, total = nn.Linear(4, 4), torch.tensor(4096.0, dtype=BF16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with amp_guard.check(audit_steps=1) as guard:
        for x, _ in samples(3):
            loss = F.mse_loss(model(x), x)
            loss.backward()
            optimizer.step()
            total += loss.detach()  # total
    assert [(alert.cause, line_of(alert)) for alert in guard.alerts] == [("stalled_sum", "total")]


def test_timesteps_that_were_cast_before_the_run_are_found_where_they_are_read():
    data = [(x, t.to(BF16)) for x, t in samples(2)]
    with amp_guard.check(audit_steps=1) as guard:
        denoise(Denoiser(fixed=True), data)
    (alert,) = guard.alerts
    assert (alert.cause, alert.module, line_of(alert)) == ("collapsed_positions", "clock", "angles")
    assert "the values of bfloat16 are 4 apart" in alert.explanation[0]
    assert "(not tried)" in alert.advice[0]


def test_compiled_code_is_audited_in_eager_mode_and_stays_compiled():
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: calls.append(None) or graph(*args)

    with amp_guard.check(audit_steps=1) as guard:
        denoise(torch.compile(Denoiser(), backend=backend), samples(3))
    (alert,) = guard.alerts
    assert (alert.module, len(graphs), len(calls)) == ("clock", 1, 3)
    assert "audited in eager mode" in alert.notes[0]


def test_the_step_after_a_skipped_one_is_audited(caplog):
    with (
        pytest.warns(amp_guard.GuardWarning, match="step 1 .* the next sound step is audited"),
        amp_guard.check(audit_steps=1, skip_bad_steps=1, max_dumps=0),
    ):
        train(net(), batches(4, bad={1: FORWARD}), dtype=BF16)
    assert [m for m in caplog.messages if "was audited" in m] == [
        "amp_guard: step 2 was audited: 0 findings"
    ]


def test_the_step_after_the_scalers_overflows_is_audited():
    model, scaler = net(), torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2.0**-8)
    model.first.register_forward_pre_hook(lambda _, args: (args[0] * 3000).half().float().sin())
    with (
        pytest.warns(amp_guard.GuardWarning, match="step 0 was skipped, so the next sound step"),
        amp_guard.check(audit_steps=0) as guard,
    ):
        train(model, batches(4), scaler=scaler, dtype=torch.float16)
    assert [(alert.cause, alert.step > 0) for alert in guard.alerts] == [
        ("collapsed_positions", True)
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"alerts": "off"}, 'alerts="off"'), ({"steps": (2, 4)}, "outside steps=")],
)
def test_options_that_rule_the_audit_out_get_a_notice(options, reason):
    with (
        pytest.warns(amp_guard.GuardWarning, match=f"step 1 .* not audited: .*{reason}"),
        amp_guard.check(audit_steps=1, **options),
    ):
        denoise(Denoiser(), samples(3))


def test_a_step_that_cannot_be_run_again_gets_a_notice():
    class Streaming(Denoiser):
        def forward(self, x, t):
            return super().forward(x + next(noise), t)

    noise = iter([0.0, 0.0, 1.0])
    with (
        pytest.warns(amp_guard.GuardWarning, match="could not be run again .*advances an iterator"),
        amp_guard.check(audit_steps=1) as guard,
    ):
        denoise(Streaming(), samples(2))
    assert (guard.alerts, list(noise)) == ([], [1.0])


def test_a_rerun_with_another_loss_gets_a_notice():
    class Streaming(Denoiser):
        def forward(self, x, t):
            return super().forward(x, t) + offsets()

    offsets = iter(range(100)).__next__  # as state inside a C extension, which is not seen
    with (
        pytest.warns(amp_guard.GuardWarning, match="run again, its loss was"),
        amp_guard.check(audit_steps=1),
    ):
        denoise(Streaming(fixed=True), samples(2))


def test_the_command_audits_a_script_that_does_not_know_of_it(monkeypatch, capsys):
    script = Path(__file__).with_name("timed.py")
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.argv", ["amp-guard", "run", "--set", "audit_steps=[1]", str(script)])
    with pytest.raises(SystemExit):
        main()
    assert "positions fall together in bfloat16 in clock at step 1" in capsys.readouterr().err


class Jittered(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.sobol = torch.quasirandom.SobolEngine(4, scramble=True, seed=1)
        self.sizes, self.marks = array.array("i"), bytearray()

    def forward(self, x):
        self.sizes.append(len(x))
        self.marks += b"x"
        return super().forward(x + self.sobol.draw(len(x)))


def test_a_librarys_object_and_arrays_of_bytes_are_put_back():
    def run(block):
        torch.manual_seed(0)
        model = Jittered()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with block:
            for _ in range(5):
                model(torch.ones(3, 4)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.weight.tolist(), model.sobol.quasi.tolist(), model.sizes, model.marks

    assert run(amp_guard.check(audit_steps=[2])) == run(contextlib.nullcontext())

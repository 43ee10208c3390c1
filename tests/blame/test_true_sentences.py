"""A message says only what is so, and a run that is healthy gets none."""

import contextlib
import math

import pytest
import torch
from accelerate.utils.memory import should_reduce_batch_size
from lightning.pytorch.utilities.memory import is_oom_error
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.data import DataLoader, TensorDataset

import amp_guard
from benchmarks.causes import false_claim

DEPTHS = pytest.mark.parametrize("depth", ["step", "op"])
FLIPPED = torch.tensor([[1.0, 0.0], [0.0, -0.5]])


def fail(loss_of, **options):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(max_dumps=0, **options):
        loss_of(model).backward()
        torch.optim.SGD(model.parameters()).step()
    return info.value


@pytest.mark.parametrize(
    ("function", "argument", "cause"),
    [
        (torch.logdet, FLIPPED, "invalid"),
        (torch.special.entr, FLIPPED, "invalid"),
        (torch.special.bessel_y0, torch.zeros(2), "divide_by_zero"),
        (lambda x: torch.polygamma(1, x), torch.zeros(2), "divide_by_zero"),
        (torch.special.ndtri, torch.ones(2), "divide_by_zero"),
        (torch.exp, torch.full((2,), 1e4), "overflow"),
        (lambda x: x.cumprod(0), torch.full((2000,), 3.0), "overflow"),
    ],
)
def test_the_cause_is_true(function, argument, cause):
    assert false_claim(function, [argument], {}) == (cause, None)


@DEPTHS
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.logdet, "logdet"),
        (lambda x: x.logdet(), "logdet"),
    ],
)
def test_a_nan_of_torchs_own_names_the_function_that_was_called(function, name, depth):
    error = fail(lambda model: model.weight.sum() * function(FLIPPED), depth=depth)
    assert error.incident.op == name
    assert "Python number" not in str(error) and "mask" not in str(error)


def test_an_infinite_argument_is_no_overflow():
    error = fail(lambda model: (model.weight * torch.normal(0.0, math.inf, (2, 2)).abs()).sum())
    assert (error.incident.op, error.incident.cause) == ("normal", "invalid")
    assert "normal was handed" in str(error)


@DEPTHS
@pytest.mark.parametrize("is_kept", [False, True])
def test_what_native_code_writes_is_not_called_state(depth, is_kept):
    model, found = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters())
    with amp_guard.check(max_dumps=0, depth=depth, level=1, on_incident=found.append):
        kept = torch.zeros(3, 2)
        for step in range(3):
            filled = kept if is_kept else torch.zeros(3, 2)
            filled.numpy()[0, 0] = math.nan if step == 2 else 1.0
            (model(torch.ones(5, 2)).sum() * filled.sum()).backward()
            optimizer.step()
    assert found[0].cause in ("unknown", "bad_input") and "is state" not in str(found[0])


@DEPTHS
def test_a_validation_row_is_named(depth):
    model, rows = nn.Linear(3, 1), torch.randn(32, 3)
    rows[2, 0] = math.nan
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(max_dumps=0, depth=depth):
        model(torch.randn(4, 3)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        with torch.no_grad():
            for (x,) in DataLoader(TensorDataset(rows), 4):
                model(x).square().mean()
    found = info.value.incident
    assert (found.phase, [each.index for each in found.samples]) == ("input", [2])


@pytest.mark.parametrize(("reduce", "is_harm"), [(torch.sigmoid, False), (torch.square, True)])
def test_an_infinite_output_is_harm_only_if_its_validation_loss_is_not_finite(reduce, is_harm):
    model, total = nn.Sequential(nn.Linear(2, 2)), 0.0
    expected = pytest.raises(amp_guard.NumericsError) if is_harm else contextlib.nullcontext()
    nn.init.constant_(model[0].weight, 3e38)
    with expected, amp_guard.check(max_dumps=0) as guard, torch.no_grad():
        for _ in range(30):
            total = total + reduce(model(torch.ones(3, 2))).mean()
    assert bool(guard.incidents) == is_harm


def test_a_penalty_from_scaled_gradients_hides_no_forward_fault():
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    with pytest.raises(amp_guard.NumericsError, match="log"), amp_guard.check(max_dumps=0):
        fit = model(-torch.ones(3, 2).log_().sub(1).log()).mean()
        scaled = torch.autograd.grad(scaler.scale(fit), [model.weight], create_graph=True)
        scaler.scale(fit + scaled[0].square().sum()).backward()
        scaler.step(torch.optim.SGD(model.parameters()))


def test_no_skip_is_promised_where_no_batch_is_at_fault():
    assert fail(lambda model: (model.weight / 0).sum()).incident.state == ["weights are untouched"]


@pytest.mark.parametrize("style", ["no_grad", "detached", "decayed"])
def test_a_loop_that_rebinds_its_weights_is_stopped_at_the_step(style):
    torch.manual_seed(0)
    weights = [torch.randn(3, 1, requires_grad=True), torch.zeros(1, requires_grad=True)]
    data = 1 + torch.rand(9, 4, 3)
    data[5, 2, 0] = -1
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(max_dumps=0):
        for step, x in enumerate(data):  # noqa: B007
            loss = (x.log() @ weights[0] + weights[1]).square().mean()
            pairs = zip(weights, torch.autograd.grad(loss, weights), strict=True)
            with torch.set_grad_enabled(style == "detached"):
                new = [(w * 0.99 if style == "decayed" else w) - 0.1 * g for w, g in pairs]
            weights = [each.detach().requires_grad_() for each in new]
    assert (step, info.value.incident.step, info.value.incident.op) == (5, 5, "log")
    assert all(each.isfinite().all() for each in weights)


def test_an_attack_inside_a_step_is_no_step():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with amp_guard.check() as guard:
        for x in torch.randn(4, 2, 3):
            for _ in range(3):
                (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
                x = (x + 0.1 * gradient.sign()).detach()
            model(x).sum().backward()
            optimizer.step()
    assert guard.run.step == 4


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_replay_that_has_no_memory_does_not_pass_for_the_runs_error(on_gpu):
    def loss_of(model):
        def run_out(*call):
            if is_in_torch_dispatch_mode() and on_gpu:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")
            torch.empty(2**60 * is_in_torch_dispatch_mode(), dtype=torch.uint8)

        model.register_forward_hook(run_out)
        return model(torch.ones(2)).sum() / 0

    error = fail(loss_of)
    assert "not enough memory" in " ".join(str(error).split())
    assert not (should_reduce_batch_size(error) or is_oom_error(error))

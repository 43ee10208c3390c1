"""Faults around the guard: the user's real error comes through, and nothing stays behind."""

import importlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import amp_guard
from amp_guard.hooks import compat
from tests import processes
from tests.support import BACKWARD, FORWARD, batches, caught, line_of, net, train

ROOT = Path(__file__).parents[2]
FAILING = """
import torch, amp_guard
model = torch.nn.Linear(2, 2)
with amp_guard.check():
    (model(torch.ones(1, 2)) * 0).log().sum().backward()
"""


def python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )


def fail(**options):
    with caught(**options) as info:
        train(net(), batches(bad={1: FORWARD}))
    assert info.value.incident.op == "log"
    return info.value.incident


def test_a_full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    data = batches(bad={1: FORWARD})
    fail(max_dumps=0)
    with pytest.warns(amp_guard.GuardWarning, match="cannot write a dump"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
            with caught() as info:
                train(net(), data)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (info.value.incident.op, info.value.incident.dump) == ("log", None)
    assert "no dump could be written" in str(info.value)
    assert os.listdir("amp_guard_dumps") == []


def test_a_folder_that_cannot_be_written_does_not_end_the_run():
    # Not a mode of 0o555, which root may write to all the same.
    Path("taken").write_text("a file")
    guard = amp_guard.check(dump_dir="taken/dumps", skip_bad_steps=1)
    with pytest.warns(amp_guard.GuardWarning, match="cannot write a dump") as said, guard:
        losses = train(net(), batches(bad={1: FORWARD, 3: BACKWARD}))
    assert (len(losses), len(guard.incidents), len(said)) == (6, 2, 1)


def test_a_missing_folder_is_made_and_two_jobs_can_share_it():
    first, second = (fail(dump_dir="a/b/c").dump for _ in range(2))
    assert first != second
    assert [amp_guard.load_dump(path).incident.op for path in (first, second)] == ["log", "log"]


def test_a_kill_in_the_middle_of_a_dump_leaves_none_that_looks_whole():
    killer = "import os; os.rename = os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    run = python(FAILING.replace("with amp", f"amp_guard.all_finite(model.bias)\n{killer}with amp"))
    assert run.returncode == -signal.SIGKILL
    assert [name.startswith(".") for name in os.listdir("amp_guard_dumps")] == [True]


def test_a_read_only_install_and_source_that_is_not_on_disk(tmp_path):
    for package in (ROOT / "amp_guard", ROOT / "kernels/amp_guard_kernels"):
        copy = tmp_path / "site" / package.name
        shutil.copytree(package, copy, ignore=shutil.ignore_patterns("__pycache__"))
        for folder in [copy, *filter(Path.is_dir, copy.rglob("*"))]:
            (folder / "__pycache__").write_text("a file, so that nothing can be cached here")
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), os.devnull)
    where = "import amp_guard_kernels; print(amp_guard_kernels.__file__)"
    run = python(where + FAILING, PYTHONPATH=str(tmp_path / "site"), **nowhere)
    assert str(tmp_path / "site") in run.stdout
    assert "NumericsError: division by zero at step 0" in run.stderr
    assert "<string>:5 in <module>\n  aten.log made 2 inf" in run.stderr
    assert "GuardWarning" not in run.stderr


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
@pytest.mark.parametrize("where", ["forward", "backward", "step", "closure"])
def test_ctrl_c_and_the_user_s_own_error(depth, error, where):
    def interrupt(*args):
        if error is KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)
        raise error

    model, ((x, _),) = net(), batches(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if where == "forward":
        model.last.register_forward_hook(interrupt)
    elif where == "backward":
        model.last.weight.register_hook(interrupt)
    elif where == "step":
        optimizer.register_step_pre_hook(interrupt)
    with pytest.raises(error), amp_guard.check(depth=depth):
        left = torch.zeros(1).log()
        model(x).sum().backward()
        optimizer.step(interrupt if where == "closure" else None)
    assert left.isinf()


def test_the_guard_goes_on_after_an_error_that_the_loop_catches(depth):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with caught(depth=depth) as info:
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(3, 3))
        hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(model, batches(1), optimizer)
        hook.remove()
        train(model, batches(bad={1: BACKWARD}), optimizer)
    assert (info.value.incident.step, line_of(info.value.incident)) == (2, "pole")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_replay_that_is_cut_short(error):
    model, calls = net(norm=True), iter(range(9))

    def second_call_fails(*args):
        if next(calls):
            raise error("out of memory")

    model.first.register_forward_hook(second_call_fails)
    parameters = list(model.parameters())
    with pytest.raises((amp_guard.NumericsError, KeyboardInterrupt)) as info, amp_guard.check():
        train(model, batches(1, {0: FORWARD}))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    # An abort puts the buffers back. Ctrl-C leaves them as the real step did.
    assert model.norm.num_batches_tracked == (error is KeyboardInterrupt)
    if error is KeyboardInterrupt:
        assert info.type is KeyboardInterrupt
    else:
        assert "not enough memory" in info.value.incident.notes[0]
        assert info.value.incident.harmed_names == ["loss"]


class Tagged(torch.Tensor):
    pass


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def test_tensor_subclasses_that_it_has_never_seen(depth):
    model = net()
    model.register_buffer("secret", Opaque())
    data = [(x.as_subclass(Tagged), y) for x, y in batches(bad={2: FORWARD})]
    with pytest.warns(amp_guard.GuardWarning, match="Opaque"), caught(depth=depth) as info:
        train(model, data)
    assert (info.value.incident.step, line_of(info.value.incident)) == (2, "log")


def test_its_own_failure_is_said_once_and_ends_nothing(own_failures):
    class Odd(nn.Linear):
        def buffers(self, recurse=True):
            raise ZeroDivisionError

    model, watch = Odd(4, 2), amp_guard.Watch("has_nan", "buffers")
    optimizer = torch.optim.SGD([model.weight], lr=0.01)
    with warnings.catch_warnings(action="error"), amp_guard.check(watch=watch):
        losses = train(model, batches(), optimizer)
    assert len(losses) == 6
    assert {type(error) for error in own_failures} == {ZeroDivisionError}
    own_failures.clear()


@pytest.mark.parametrize(
    ("name", "notice", "fault"),
    [
        ("_current_autograd_node", "not traced to its forward line", FORWARD),
        ("_is_any_autocast_enabled", "slower", BACKWARD),
        ("_are_functorch_transforms_active", "torch.func is not noticed", BACKWARD),
        ("_is_fwd_grad_enabled", "custom autograd function", BACKWARD),
        ("_len_torch_dispatch_stack", "dispatch modes", BACKWARD),
    ],
)
def test_a_missing_private_api_costs_one_feature(name, notice, fault):
    saved = dict(vars(compat))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch._C, name)
            importlib.reload(compat)
        with pytest.warns(amp_guard.GuardWarning, match=notice), caught() as info:
            model = net()
            with torch.no_grad():
                model(torch.ones(2, 4))
            train(model, batches(bad={1: fault}))
    finally:
        vars(compat).update(saved)
    assert line_of(info.value.incident) == ("log" if fault == FORWARD else "pole")


def test_importing_loads_nothing_heavy_and_patches_nothing():
    code = """
import sys, torch
from amp_guard.hooks import compat
from tests.support import torch_state
before = torch_state()
import amp_guard
amp_guard.check, amp_guard.audit, amp_guard.debugging, amp_guard.testing
assert torch_state() == before
print({"lightning", "pytorch_lightning", "hydra", "cupy", "numba"} & set(sys.modules))
"""
    run = python(code, cwd=ROOT)
    assert run.stdout == "set()\n", run.stderr


WITHOUT_AN_API = """
import concurrent.futures.thread, logging, os, sys, numba, torch
logging.basicConfig()
owner, name = (os if sys.argv[1] == "os" else torch._C), sys.argv[2]
hidden = getattr(owner, name)
delattr(owner, name)
import amp_guard
guard = amp_guard.check(max_dumps=0)
setattr(owner, name, hidden)
with guard:
    torch.nn.Linear(4, 1)(torch.zeros(2, 4).log()).sum().backward()
"""


@pytest.mark.parametrize(
    ("owner", "name", "said"),
    [
        ("os", "register_at_fork", "aten.log made"),
        ("torch", "_DisableFuncTorch", "aten.log made"),
        ("torch", "_DisableAutocast", "the guard is off"),
    ],
)
def test_a_missing_api_crashes_nothing_and_the_terminal_has_each_thing_once(owner, name, said):
    command = [sys.executable, "-c", WITHOUT_AN_API, owner, name]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.stderr.count(said), done.returncode) == (1, int("log" in said))


def test_a_run_that_checked_nothing_says_so(sandbox):
    (sandbox / "launch.py").write_text("print('submitted')")
    done = processes.python("-m", "amp_guard", "run", "launch.py")
    assert done.returncode == 0
    assert "no training was checked" in " ".join(done.stderr.split())

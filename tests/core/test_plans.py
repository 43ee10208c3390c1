"""The guard keeps its scan plans from step to step, and must never read a stale address.

Each change below moves tensors in the middle of a block. Their old memory is filled with NaN, so
that reading it is a false alarm.
"""

import contextlib
import copy
import ctypes
import math
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_guard
from tests.kernels.device import cuda_host_code
from tests.support import assert_same, caught

STEPS_BEFORE, STEPS_AFTER = 4, 3
LENGTH = 8

pytestmark = pytest.mark.filterwarnings(
    "error::amp_guard.GuardWarning", "ignore:grad and param do not obey the gradient layout"
)


@pytest.fixture(params=[contextlib.nullcontext, cuda_host_code], ids=["cpu", "cuda_host_code"])
def path(request):
    return request.param


class Part(nn.Module):
    """No loss depends on the last element of any of its tensors, so only a scan finds NaN there."""

    def __init__(self):
        super().__init__()
        self.trained = nn.Parameter(torch.rand(LENGTH))
        self.frozen = nn.Parameter(torch.rand(LENGTH), requires_grad=False)
        self.register_buffer("buffer", torch.rand(LENGTH))

    def forward(self, x):
        return x * self.trained[:4] + self.frozen[:4] * self.buffer[:4]


class Run:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(OrderedDict(first=nn.Linear(4, 4), part=Part()))
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.01)
        self.losses, self._old_memory = [], []

    def train(self, steps=1, after_backward=lambda: None):
        for _ in range(steps):
            self.backward()
            after_backward()
            self.optimizer.step()
            # In place, so that the gradients' addresses too change only when a test says so.
            self.optimizer.zero_grad(set_to_none=False)

    def backward(self):
        x = torch.randn(8, 4).to(self.model.first.weight.dtype)
        loss = F.mse_loss(self.model(x), x)
        loss.backward()
        self.losses.append(loss.item())

    def tensors(self, module=None):
        module = module or self.model
        found = [*module.parameters(), *module.buffers()]
        for parameter in module.parameters():
            state = self.optimizer.state.get(parameter, {})
            found += [value for name, value in state.items() if name != "step"]
            found += [] if parameter.grad is None else [parameter.grad]
        return found

    def swap_in_optimizer(self, old, new):
        parameters = self.optimizer.param_groups[0]["params"]
        parameters[:] = [new if each is old else each for each in parameters]
        del self.optimizer.state[old]

    def spoil_and_keep(self, old):
        for tensor in old:
            write_nan(tensor.data_ptr(), tensor.nbytes)
        self._old_memory += old

    @contextlib.contextmanager
    def replacing(self):
        """The memory of whatever is replaced inside is left full of NaN."""
        before = [tensor.detach() for tensor in self.tensors()]
        yield
        in_use = {tensor.data_ptr() for tensor in self.tensors()}
        old = [tensor for tensor in before if tensor.data_ptr() not in in_use]
        assert old
        self.spoil_and_keep(old)

    def squat(self, size):
        """Take freed memory, which cannot be kept: allocators hand out such a block again soon."""
        self.spoil_and_keep([torch.empty(size, dtype=torch.uint8) for _ in range(4)])


def write_nan(address, size):
    """Unseen by torch, so that only a scan of this memory can tell. All ones make a NaN."""
    ctypes.memset(address, 0xFF, size)


def write_nan_last(tensor):
    write_nan(
        tensor.data_ptr() + (len(tensor) - 1) * tensor.stride(0) * tensor.itemsize, tensor.itemsize
    )


def resize(tensor, length):
    trainable = tensor.requires_grad
    tensor.requires_grad_(False).resize_(length)[LENGTH:] = 0.5
    tensor.requires_grad_(trainable)


def convert(run, dtype):
    with run.replacing():
        run.model.to(dtype)
        # Loading casts the state to its parameters' dtype.
        run.optimizer.load_state_dict(run.optimizer.state_dict())


def widen(run):
    convert(run, torch.float64)


def narrow(run):
    convert(run, torch.bfloat16)


def assign_data(run):
    with run.replacing():
        for tensor in run.tensors():
            tensor.data = tensor.detach().clone()


def assign_strided_data(run):
    """With NaN between the elements."""
    with run.replacing():
        for tensor in run.tensors(run.model.part):
            spaced = torch.full((2 * LENGTH,), math.nan)[::2]
            tensor.data = spaced.copy_(tensor.detach())


def grow(run):
    for tensor in run.tensors(run.model.part):
        size = tensor.nbytes
        resize(tensor, 300)
        run.squat(size)


def shrink(run):
    """The address stays, but what lies past the new end is no longer the tensor's."""
    for tensor in run.tensors(run.model.part):
        resize(tensor, LENGTH - 2)
        write_nan(tensor.data_ptr() + tensor.nbytes, 2 * tensor.itemsize)


def free_and_allocate(run):
    """As FSDP does with a shard."""
    for tensor in run.tensors():
        storage, values = tensor.untyped_storage(), tensor.detach().clone()
        address = tensor.data_ptr()
        while tensor.data_ptr() == address:
            storage.resize_(0)
            run.squat(values.nbytes)
            storage.resize_(values.nbytes)
        # No version counter moves.
        ctypes.memmove(tensor.data_ptr(), values.data_ptr(), values.nbytes)


def load_optimizer(run):
    with run.replacing():
        run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))


def replace_parameters(run):
    part, other = run.model.part, Part()
    with run.replacing():
        run.swap_in_optimizer(part.trained, other.trained)
        part.trained, part.frozen, part.buffer = other.trained, other.frozen, other.buffer


def replace_submodule(run):
    with run.replacing():
        old, run.model.part = run.model.part, Part()
        run.swap_in_optimizer(old.trained, run.model.part.trained)


def add_group(run):
    """Nothing moves, but the plans' lists grow."""
    run.model.earlier, run.model.part = run.model.part, Part()
    run.optimizer.add_param_group({"params": [run.model.part.trained], "lr": 0.1})


MOVES = [
    widen,
    narrow,
    assign_data,
    assign_strided_data,
    grow,
    shrink,
    free_and_allocate,
    load_optimizer,
]
ADDITIONS = [replace_parameters, replace_submodule, add_group]


def healthy_run(change, mid_step):
    run = Run()
    run.train(STEPS_BEFORE)
    if mid_step:
        run.train(after_backward=lambda: change(run))
    else:
        change(run)
    run.train(STEPS_AFTER)
    return run


def assert_silent_and_identical(change, mid_step, path):
    plain = healthy_run(change, mid_step)
    with path(), amp_guard.check() as guard:
        guarded = healthy_run(change, mid_step)
    assert not guard.incidents
    assert guarded.losses == plain.losses
    assert all(tensor.isfinite().all() for tensor in guarded.tensors())
    assert_same(guarded.tensors(), plain.tensors())


@pytest.mark.parametrize("change", MOVES + ADDITIONS)
def test_the_old_memory_is_not_read(change, path):
    assert_silent_and_identical(change, False, path)


# A submodule that has run in this step is checked until the step ends.
@pytest.mark.parametrize("change", [*MOVES, replace_parameters, add_group])
def test_nor_is_it_after_a_change_between_backward_and_the_update(change, path):
    assert_silent_and_identical(change, True, path)


def spoil_weight(run):
    write_nan_last(run.model.part.trained)
    run.train()


def spoil_gradient(run):
    run.train(after_backward=lambda: write_nan_last(run.model.part.trained.grad))


def spoil_buffer(run):
    write_nan_last(run.model.part.buffer)
    run.train()


def spoil_frozen(run):
    # Frozen weights and state are scanned when they are seen to be written.
    run.model.part.frozen[-1:].sub_(100).sqrt_()
    run.train()


def spoil_state(run):
    # An infinity here, unlike a NaN, leaves the weight finite.
    run.optimizer.state[run.model.part.trained]["exp_avg_sq"][-1:].fill_(math.inf)
    run.train()


HARMED = {
    spoil_weight: "part.trained",
    spoil_gradient: "part.trained.grad",
    spoil_buffer: "part.buffer",
    spoil_frozen: "part.frozen",
    spoil_state: "part.trained.exp_avg_sq",
}


@pytest.mark.parametrize("spoil", HARMED)
@pytest.mark.parametrize("change", MOVES + ADDITIONS)
def test_the_new_memory_is_read(change, spoil, path):
    # What a tensor holds when it joins is its baseline, so a new one gets a healthy step first.
    run, settling = Run(), int(change in ADDITIONS)
    with path(), caught(max_dumps=0) as info:
        run.train(STEPS_BEFORE)
        change(run)
        run.train(settling)
        spoil(run)
        run.train(STEPS_AFTER)
    incident = info.value.incident
    assert (incident.step, incident.harmed_names) == (STEPS_BEFORE + settling, [HARMED[spoil]])


def sharded_run():
    """The part's untrained tensors have memory only while it runs, so every scan finds none."""
    run = Run()
    part = run.model.part
    shards = [(tensor, tensor.detach().clone()) for tensor in (part.frozen, part.buffer)]

    def gather(*hook_arguments):
        for tensor, values in shards:
            tensor.untyped_storage().resize_(values.nbytes)
            tensor.copy_(values)

    def free(*hook_arguments):
        for tensor, _ in shards:
            tensor.untyped_storage().resize_(0)

    run.train(STEPS_BEFORE)
    free()
    part.register_forward_pre_hook(gather)
    part.register_forward_hook(free)
    run.train(STEPS_AFTER)
    gather()
    return run


def test_a_tensor_is_not_read_while_its_storage_is_freed(path):
    plain = sharded_run()
    notice = pytest.warns(amp_guard.GuardWarning, match="storage has been freed")
    with notice, path(), amp_guard.check() as guard:
        guarded = sharded_run()
    assert not guard.incidents
    assert guarded.losses == plain.losses
    assert_same(guarded.tensors(), plain.tensors())

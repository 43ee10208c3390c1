"""Healthy runs that a guard could crash, change or slow down."""

import contextlib
import gc
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import amp_guard
from amp_guard.measure import defer_on_cpu
from tests.support import BACKWARD, assert_same, batches, caught, net, train

CHAIN = """
import torch, amp_guard
layer = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
for depth, move in ("step", lambda x: x @ layer.weight), ("module", layer):
    with amp_guard.check(depth=depth):
        state = torch.randn(2, 2)
        for _ in range(10_000):
            state = state + 1e-4 * torch.tanh(move(state))
        state.sum().backward()
        optimizer.step()
        del state
"""
WITHOUT_PRIVATE_APIS = """
import warnings, torch, torch._dynamo
del torch._C._current_autograd_node
import amp_guard
from tests.support import FORWARD, batches, net, train
with amp_guard.check(skip_bad_steps=1, max_dumps=0) as guard:
    train(net(), batches(bad={2: FORWARD}))
print([(incident.step, incident.op, incident.skipped) for incident in guard.incidents])
"""


def in_a_process(program, request):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)


def test_a_long_autograd_chain_is_freed(request):
    assert in_a_process(CHAIN, request).returncode == 0


def test_a_missing_private_api_costs_one_feature_and_says_so(request):
    done = in_a_process(WITHOUT_PRIVATE_APIS, request)
    assert done.stdout.strip() == "[(2, 'log', True)]"
    assert done.stderr.count("has no torch._C._current_autograd_node") == 1


def test_parameters_can_be_swapped_inside_the_block(depth):
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        with amp_guard.check(depth=depth):
            with torch.device("meta"):
                model = nn.Linear(4, 2)
            model.to_empty(device="cpu").reset_parameters()
            train(model, batches())
            model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)
    assert model.weight.dtype == torch.float64


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("method", ["__call__", "forward"])
def test_an_encoder_keeps_its_fast_path(depth, method, autocast):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    model = layer if autocast else nn.TransformerEncoder(layer, 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    results = []
    for guard in contextlib.nullcontext(), amp_guard.check(depth=depth):
        with guard, torch.no_grad(), torch.autocast("cpu", enabled=autocast):
            results.append(getattr(model, method)(x, src_key_padding_mask=padding))
    assert_same(*results)


def test_a_parameter_that_joins_later_gets_a_baseline():
    model = nn.Linear(4, 1)
    model.prior = nn.Parameter(torch.tensor([0.0, 0.0, -torch.inf]))
    optimizer = torch.optim.SGD([model.weight, model.bias], lr=0.01)
    with amp_guard.check() as guard:
        for step, (x, _) in enumerate(batches()):
            if step == 2:
                optimizer.add_param_group({"params": [model.prior]})
            model.zero_grad()
            (model(x).mean() * model.prior.softmax(0)[0]).backward()
            optimizer.step()
    assert not guard.incidents and model.prior[0] != 0


def test_a_scaler_class_defined_inside_the_block_is_followed():
    with defer_on_cpu(), amp_guard.check() as guard:

        class Own(torch.amp.GradScaler):
            def scale(self, outputs):
                if self._scale is None:
                    self._lazy_init_scale_growth_tracker(outputs.device)
                return outputs * self._scale

        train(net(), batches(bad={2: BACKWARD}), scaler=Own("cpu", init_scale=64.0))
    assert not guard.incidents
    assert guard.metrics()["loss_scale"] == 32


def test_gradients_that_are_views_are_scanned_before_the_loop_clamps_them():
    model = net()
    for parameter in model.parameters():
        parameter.grad = torch.zeros(2, *parameter.shape)[0]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with caught() as info:
        (model.last.bias - model.last.bias.detach()).sqrt().sum().backward()
        for parameter in model.parameters():
            parameter.grad.clamp_(-1, 1)
        optimizer.step()
    assert info.value.incident.harmed_names == ["last.bias.grad"]


def test_a_new_optimizer_does_not_search_the_heap():
    with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as search, amp_guard.check():
        for _ in range(5):
            latent = torch.zeros(8, requires_grad=True)
            optimizer = torch.optim.SGD([latent], lr=0.1)
            (latent - 1).square().sum().backward()
            optimizer.step()
    assert search.call_count == 0


def test_a_deleted_local_is_freed():
    class Loop:
        def fit(self):
            model, checkpoint = net(), np.zeros(10)
            reference = weakref.ref(checkpoint)
            model(torch.randn(2, 4))
            del checkpoint
            return reference()

    with amp_guard.check():
        assert Loop().fit() is None


def alive(references):
    return sum(not reference.expired() for reference in references)


def test_a_teacher_s_logits_are_freed():
    teacher, student = nn.Linear(1, 4096).requires_grad_(False), nn.Linear(1, 8)
    references = []
    with amp_guard.check():
        for x in torch.randn(8, 1024, 1):
            with torch.no_grad():
                logits = teacher(x)
            references.append(StorageWeakRef(logits.untyped_storage()))
            (student(x) - logits[:, :8]).square().mean().backward()
            del logits
            assert alive(references) <= 1


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("skips", [0, 1])
def test_validation_inside_an_accumulation_window_keeps_few_batches(skips, in_place):
    model, references = nn.Linear(1024, 1), []
    with amp_guard.check(skip_bad_steps=skips):
        model(torch.randn(4, 1024)).sum().backward()
        with torch.no_grad():
            for _ in range(40):
                x = torch.from_numpy(np.ones((512, 1024), "float32"))
                references.append(StorageWeakRef(x.untyped_storage()))
                model(x.div_(255) if in_place else x)
                assert alive(references) <= 14


def test_the_work_of_an_episode_that_keeps_its_graph_is_linear():
    policy, critic = nn.Linear(8, 2), nn.Linear(8, 1)

    def calls(length):
        count = iter(range(10**9))
        with amp_guard.check():
            sys.setprofile(lambda *event: next(count))
            try:
                terms = []
                for observation in torch.randn(length, 8):
                    with torch.no_grad():
                        value = critic(observation)[0]
                    terms.append(policy(observation).log_softmax(-1)[0] * value)
                torch.stack(terms).sum().backward()
            finally:
                sys.setprofile(None)
        return next(count)

    calls(5)
    assert calls(400) < 13 * calls(40)

"""A fault is planted in the middle of each architecture, after two healthy steps."""

import warnings

import pytest
import torch

import amp_guard
from tests.support import assert_same, line_of

pytest.importorskip("transformers")

from tests.corpus.architectures import ARCHITECTURES

BAD_STEP = 2


def overflow(output, armed):
    logit = output.tanh() + (200 if armed else -10)
    return output + logit.exp()  # forward


def pole(output, armed):
    gap = output - output.detach() + (0 if armed else 1)
    return output + 0.1 * gap.sqrt()  # backward


PLANTS = {
    "forward": (overflow, "exp", "overflow"),
    "backward": (pole, "sqrt", "divide_by_zero"),
}


def plant(module, fault):
    """End the module's forward with `fault`, which does harm once `module.armed` is set."""
    forward = module.forward
    module.forward = lambda *args, **kwargs: fault(forward(*args, **kwargs), module.armed)
    module.armed = False


@pytest.mark.parametrize("phase", PLANTS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_planted_fault_is_placed(name, phase, caplog):
    architecture = ARCHITECTURES[name]
    fault, op, cause = PLANTS[phase]
    model = architecture.build()
    middle = model.get_submodule(architecture.middle)
    plant(middle, fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        batch = architecture.batch()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()

    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(max_dumps=0) as guard:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            for _ in range(BAD_STEP):
                step()
        assert (guard.incidents, guard.alerts) == ([], [])
        assert [str(w.message) for w in said if w.category is amp_guard.GuardWarning] == []
        assert [r.message for r in caplog.records if r.name.startswith("amp_guard")] == []
        good = {key: value.clone() for key, value in model.state_dict().items()}
        middle.armed = True
        step()

    incident = info.value.incident
    assert (incident.step, incident.phase, incident.cause) == (BAD_STEP, phase, cause)
    assert (incident.op, incident.module) == (op, architecture.middle)
    assert (incident.file, line_of(incident)) == (__file__, phase)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert_same(dict(model.state_dict()), good)

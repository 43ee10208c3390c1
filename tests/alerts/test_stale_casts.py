import pytest
import torch

from tests.alerts.loops import Loop, mlp
from tests.support import line_of

KIND = "stale_autocast_cache"


def by_hand(loop):
    with torch.no_grad():
        for parameter in loop.parameters:
            parameter -= 0.01 * parameter.grad  # update


@pytest.mark.parametrize(
    ("outer", "options"),
    [
        (True, {}),
        (True, {"scale": 8}),
        (True, {"update": by_hand}),
        (False, {"autocast": torch.bfloat16}),
    ],
    ids=["plain", "scaler", "by_hand", "switched_off_outside"],
)
def test_an_outer_block_keeps_the_old_weights(outer, options):
    with torch.autocast("cpu", enabled=outer):
        alert = Loop(**options).alert(4, KIND)
    assert (line_of(alert), alert.step) == ("update", 1)
    assert "3.weight" in alert.harmed_names


def test_autocast_that_is_switched_on_for_good():
    torch.set_autocast_enabled("cpu", True)
    try:
        Loop().alert(4, KIND)
    finally:
        torch.set_autocast_enabled("cpu", False)
        torch.clear_autocast_cache()


def test_it_is_found_by_a_guard_for_each_step():
    with torch.autocast("cpu"):
        Loop().alert(4, KIND, per_step=True)


def test_a_block_for_each_step_may_hold_the_update():
    class Inside(Loop):
        def step(self):
            with torch.autocast("cpu"):
                super().step()

    assert Inside().alerts(6) == []


def test_clearing_the_cache_cures_it():
    with torch.autocast("cpu"):
        assert Loop(after=lambda loop: torch.clear_autocast_cache()).alerts(6) == []


def test_weights_that_need_no_cast_are_not_cached():
    with torch.autocast("cpu"):
        assert Loop(mlp(torch.bfloat16)).alerts(6) == []

"""Each condition, hitting and not, against values worked out by hand."""

import math
from math import inf, nan

import pytest
import torch

from amp_guard.measure import defer_on_cpu
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch import Watcher, describe

# max 5, min -4, mean 0.8, abs mean 2.4, two zeros in five; squared deviations add up to 46.8.
VALUES = [-4.0, 0.0, 0.0, 3.0, 5.0]
SD = math.sqrt(46.8 / 4)
BOUNDS = {"range_start_inclusive": 0, "range_end_inclusive": 3}


def judge(watch, values, scale=None, dtype=torch.float32):
    watcher = Watcher([watch])
    tensor = torch.tensor(values, dtype=dtype)
    if scale is not None:
        tensor, scale = tensor * scale, torch.tensor(scale)
    watcher.observe(watch.target, 0, ["x"], [tensor], scale=scale)
    return watcher.evaluate()


def judge_change(watch, before, after):
    watcher = Watcher([watch])
    param = torch.nn.Parameter(torch.tensor(before))
    watcher.before_update(0, ["w"], [param])
    if len(before) == len(after):
        param.data.copy_(torch.tensor(after))
    else:
        param.data = torch.tensor(after)
    watcher.after_update(0, ["w"], [param])
    return watcher.evaluate()


@pytest.mark.parametrize("scale", [None, 1024.0])
@pytest.mark.parametrize(
    ("condition", "parameter", "value", "hitting", "passing"),
    [
        ("threshold", "max_gt", 5, 4.9, 5),
        ("threshold", "max_lt", 5, 5.1, 5),
        ("threshold", "min_gt", -4, -4.1, -4),
        ("threshold", "min_lt", -4, -3.9, -4),
        ("threshold", "max_min_gt", 9, 8.9, 9),
        ("threshold", "max_min_lt", 9, 9.1, 9),
        ("threshold", "mean_gt", 0.8, 0.79, 0.81),
        ("threshold", "mean_lt", 0.8, 0.81, 0.79),
        ("threshold", "sd_gt", SD, 3.42, 3.43),
        ("threshold", "sd_lt", SD, 3.43, 3.42),
        ("init", "zero_percentage_ge", 40, 40, 40.1),
        ("init", "max_gt", 5, 4.9, 5),
        ("init", "min_lt", -4, -3.9, -4),
        ("too_large", "abs_mean_gt", 2.4, 2.39, 2.41),
        ("too_large", "max_gt", 5, 4.9, 5),
        ("too_large", "min_gt", -4, -4.1, -4),
        ("too_large", "mean_gt", 0.8, 0.79, 0.81),
        ("too_small", "abs_mean_lt", 2.4, 2.41, 2.39),
        ("too_small", "max_lt", 5, 5.1, 5),
        ("too_small", "min_lt", -4, -3.9, -4),
        ("too_small", "mean_lt", 0.8, 0.81, 0.79),
        ("all_zero", "zero_percentage_ge", 40, 40, 40.1),
        ("range", "range_percentage_gt", 60, 59.9, 60),
        ("range", "range_percentage_lt", 60, 60.1, 60),
        ("range", "max_min_gt", 9, 8.9, 9),
        ("range", "max_min_lt", 9, 9.1, 9),
    ],
)
def test_limits(condition, parameter, value, hitting, passing, scale):
    keys = {"target": "grads", **(BOUNDS if condition == "range" else {})}
    [hit] = judge(Watch(condition, **keys, **{parameter: hitting}), VALUES, scale)
    assert (hit.condition, hit.name, hit.step, hit.parameter) == (condition, "x", 0, parameter)
    assert (hit.value, hit.limit, hit.not_evaluated) == (pytest.approx(value), hitting, None)
    assert judge(Watch(condition, **keys, **{parameter: passing}), VALUES, scale) == []


@pytest.mark.parametrize(
    ("condition", "count", "passing"),
    [("has_nan", 1, [1, inf]), ("has_inf", 2, [1, nan]), ("overflow", 3, [1, 3e38])],
)
def test_non_finite_counts(condition, count, passing):
    [hit] = judge(Watch(condition), [1, nan, inf, -inf])
    assert (hit.value, hit.not_evaluated) == (count, None)
    assert judge(Watch(condition), passing) == judge(Watch(condition), []) == []


def test_each_limit_that_is_passed_hits():
    hits = judge(Watch("too_large", abs_mean_gt=1, max_gt=1, mean_gt=1), VALUES)
    assert [hit.parameter for hit in hits] == ["abs_mean_gt", "max_gt"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_the_mean_of_a_long_tensor_is_not_that_of_its_first_chunk(dtype):
    [hit] = judge(Watch("too_large", mean_gt=0.4), [0] * 10_000 + [1] * 10_000, dtype=dtype)
    assert hit.value == pytest.approx(0.5)


def test_one_value_has_no_deviation():
    assert [hit.value for hit in judge(Watch("threshold", sd_lt=1), [7.0])] == [0]


def test_an_infinity_is_too_large():
    hits = judge(Watch("too_large", abs_mean_gt=9, max_gt=9, min_gt=9, mean_gt=9), [1, inf])
    assert {h.parameter: h.value for h in hits} == {
        "abs_mean_gt": inf,
        "max_gt": inf,
        "mean_gt": inf,
    }
    assert [hit.value for hit in judge(Watch("too_small", max_lt=0), [-inf])] == [-inf]


@pytest.mark.parametrize(
    ("watch", "values", "reason"),
    [
        (Watch("too_large", max_gt=0, mean_gt=0), [1, nan], "it holds NaN"),
        (Watch("range", **BOUNDS, range_percentage_gt=1), [1, nan], "it holds NaN"),
        (Watch("too_small", max_lt=1), [], "it is empty"),
        (Watch("all_zero"), [], "it is empty"),
        (Watch("threshold", sd_gt=1), [1, inf], "an infinity leaves sd undefined"),
        (Watch("threshold", mean_gt=1), [-inf, inf], "an infinity leaves mean undefined"),
        (Watch("spike"), [nan], "it is not finite"),
    ],
)
def test_what_cannot_be_evaluated_is_not_a_pass(watch, values, reason):
    [hit] = judge(watch, values)
    assert (hit.value, hit.not_evaluated) == (None, reason)
    assert describe(hit).endswith(f"was not evaluated, because {reason}")


def test_an_unreadable_tensor_is_not_a_pass():
    watcher = Watcher([Watch("has_nan")])
    watcher.observe("grads", 0, ["x"], [torch.empty(3, device="meta")])
    assert [hit.not_evaluated for hit in watcher.evaluate()] == ["cannot read a meta tensor"]


def test_range_bounds_are_unscaled_without_reading_the_scale(monkeypatch):
    monkeypatch.setattr("amp_guard.watch.ranges._COPY_ELEMENTS", 6)
    watcher = Watcher([Watch("range", match="[abd]", **BOUNDS, range_percentage_gt=0)])
    values = [VALUES, [1.0, 9.0], [1.0], [3.0, 4.0, 4.0, 4.0]]
    with defer_on_cpu():
        grads = [torch.tensor(each, dtype=torch.float16) * 512 for each in values]
        watcher.observe("grads", 0, "abcd", grads, scale=torch.tensor(512.0))
        assert not any(scan.ready for scan in watcher.pending())
        assert {hit.name: hit.value for hit in watcher.evaluate()} == {"a": 60, "b": 50, "d": 25}


# mean|change| = (0.5 + 0 + 1) / 3 and mean|before| = (1 + 2 + 3) / 3, so the ratio is 1/4.
BEFORE, AFTER = [1.0, -2.0, 3.0], [1.5, -2.0, 2.0]


@pytest.mark.parametrize(
    ("condition", "parameter", "hitting", "passing"),
    [
        ("change_too_large", "abs_mean_update_ratio_gt", 0.24, 0.26),
        ("change_too_small", "abs_mean_update_ratio_lt", 0.26, 0.24),
    ],
)
def test_update_ratio(condition, parameter, hitting, passing):
    [hit] = judge_change(Watch(condition, **{parameter: hitting}), BEFORE, AFTER)
    assert (hit.name, hit.parameter, hit.value) == ("w", parameter, pytest.approx(0.25))
    assert judge_change(Watch(condition, **{parameter: passing}), BEFORE, AFTER) == []


def test_epsilon_is_added_to_the_earlier_mean():
    [hit] = judge_change(Watch("change_too_large", epsilon=2), BEFORE, AFTER)
    assert hit.value == pytest.approx(0.5 / 4)
    [hit] = judge_change(Watch("change_too_large", epsilon=0), [0.0], [1.0])
    assert hit.value == inf


@pytest.mark.parametrize(
    ("tolerance", "hits"),
    [({}, 0), ({"atol": 1}, 1), ({"atol": 0.9}, 0), ({"rtol": 0.5}, 1), ({"rtol": 0.49}, 0)],
)
def test_not_changed_tolerances(tolerance, hits):
    found = judge_change(Watch("not_changed", **tolerance), BEFORE, AFTER)
    assert [hit.value for hit in found] == [0.5] * hits


def test_equal_nan():
    [hit] = judge_change(Watch("not_changed", equal_nan=True), [1, nan], [1, nan])
    assert hit.not_evaluated is None
    assert judge_change(Watch("not_changed", equal_nan=True), [1, nan], [2, nan]) == []


@pytest.mark.parametrize("condition", ["change_too_large", "change_too_small", "not_changed"])
@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ([1, nan], [1, nan], "it held NaN or inf before the update"),
        ([1.0, 2.0], [1, nan], "it holds NaN or inf"),
        ([1.0, 2.0], [1.0], "its shape changed from [2] to [1]"),
        ([], [], "it is empty"),
    ],
)
def test_a_change_that_cannot_be_measured_is_not_a_pass(condition, before, after, reason):
    assert [hit.not_evaluated for hit in judge_change(Watch(condition), before, after)] == [reason]


def losses_hit(losses, **parameters):
    watcher = Watcher([Watch("spike", **parameters)])
    hits = []
    for step, loss in enumerate(losses):
        watcher.observe("loss", step, ["loss"], [torch.tensor(float(loss))])
        hits += watcher.evaluate()
    return [(hit.step, hit.value, hit.limit) for hit in hits]


def test_spike_must_pass_the_factor():
    assert losses_hit([2] * 10 + [10.5]) == [(10, 10.5, 10)]
    assert losses_hit([2] * 10 + [10]) == []
    assert losses_hit([-2] * 10 + [-1, 7]) == [(11, 7, 6)]


def test_spike_must_pass_the_noise_too():
    # Median 1, mean 3; eight deviations of -2 and two of 8 give a variance of 160 / 9.
    noisy = [1] * 8 + [11] * 2
    assert losses_hit([*noisy, 29]) == [(10, 29, pytest.approx(3 + 6 * math.sqrt(160 / 9)))]
    assert losses_hit([*noisy, 28]) == []


def test_spike_needs_a_history_and_forgets_old_values():
    assert losses_hit([2] * 9 + [1000]) == []
    assert losses_hit([0] * 20 + [1]) == []
    assert losses_hit([100] * 4 + [1] * 4 + [6], window=4) == [(8, 6, 5)]


def test_one_spike_does_not_hide_the_next_and_a_lasting_rise_stops_hitting():
    assert [hit[0] for hit in losses_hit([1] * 50 + [1e6, 1, 1, 100])] == [50, 53]
    steps = [hit[0] for hit in losses_hit([1] * 50 + [100] * 50)]
    assert steps[0] == 50
    assert steps[-1] < 65


def test_a_gradient_spike_is_in_the_unscaled_norm_and_each_optimizer_has_its_own_history():
    watcher = Watcher([Watch("spike", target="grads")])

    def step(number, names, size, scale):
        grads = [torch.tensor([3.0 * size * scale]), torch.tensor([4.0 * size * scale])]
        watcher.observe("grads", number, names, grads, scale=torch.tensor(scale))
        return watcher.evaluate()

    for number in range(0, 24, 2):
        assert step(number, "ab", 1, 2.0**number) == step(number + 1, "cd", 100, 1.0) == []
    [hit] = step(24, "ab", 10, 8.0)
    assert (hit.name, hit.value, hit.limit) == ("grad_norm", pytest.approx(50), pytest.approx(25))


@pytest.mark.parametrize(
    ("watch", "values", "text"),
    [
        (Watch("too_large", max_gt=1), VALUES, "the gradient of x has max 5 > 1"),
        (
            Watch("all_zero", target="outputs"),
            [0],
            "the output of x has zero_percentage 100 >= 100",
        ),
        (Watch("has_inf", target="buffers"), [inf, inf], "buffer x holds 2 inf"),
    ],
)
def test_a_hit_reads_as_a_sentence(watch, values, text):
    assert describe(*judge(watch, values)) == f"watchpoint {watch.condition} at step 0: {text}"

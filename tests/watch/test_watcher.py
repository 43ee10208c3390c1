import warnings
import weakref
from math import inf

import pytest
import torch

from amp_guard import measure
from amp_guard.vocabulary.notices import GuardWarning, forget_warnings
from amp_guard.vocabulary.watchpoints import Watch
from amp_guard.watch import Watcher


def steps_hit(watch, steps=8):
    watcher = Watcher([watch])
    for step in range(steps):
        watcher.observe(watch.target, step, ["x"], [torch.zeros(2)])
    return [hit.step for hit in watcher.evaluate()]


def test_every_and_start():
    assert steps_hit(Watch("all_zero")) == list(range(8))
    assert steps_hit(Watch("all_zero", every=3)) == [0, 3, 6]
    assert steps_hit(Watch("all_zero", every=3, start=2)) == [2, 5]
    watcher = Watcher([Watch("all_zero", every=3)])
    assert [watcher.wants("grads", step) for step in range(4)] == [True, False, False, True]
    assert not watcher.wants("params", 0)


def test_init_judges_each_tensor_once():
    watcher = Watcher([Watch("init")])
    hits = []
    for step, names in enumerate(["a", "b", "ab"]):
        watcher.observe("params", step, names, [torch.zeros(1) for _ in names])
        hits += watcher.evaluate()
    assert [(hit.step, hit.name) for hit in hits] == [(0, "a"), (1, "b")]


def test_twenty_watches_use_the_scan_that_they_are_given():
    watcher = Watcher([Watch("too_large", match="g*", max_gt=limit) for limit in range(20)])
    grads = [torch.full((3,), 2.5), torch.full((3,), 99.0), torch.zeros(3)]
    scan = measure.scan_stats(grads)
    watcher.observe("grads", 0, ["g0", "other", "g1"], grads, stats=scan)
    assert watcher.pending() == [scan]
    assert [(h.name, h.limit) for h in watcher.evaluate()] == [("g0", 0), ("g0", 1), ("g0", 2)]
    assert watcher.pending() == watcher.evaluate() == []


def test_only_matching_tensors_are_scanned_and_none_is_kept():
    watcher = Watcher([Watch("all_zero", target="buffers", match=["a", "c"])])
    tensors = [torch.zeros(2) for _ in range(3)]
    references = [weakref.ref(tensor) for tensor in tensors]
    watcher.observe("buffers", 0, "abc", tensors)
    del tensors
    assert [len(scan) for scan in watcher.pending()] == [2]
    assert [reference() for reference in references] == [None] * 3
    assert [hit.name for hit in watcher.evaluate()] == ["a", "c"]


def test_only_parameters_under_a_change_condition_are_copied():
    watcher = Watcher([Watch("not_changed", match="small"), Watch("has_nan", target="params")])
    params = [torch.zeros(10), torch.zeros(10_000)]
    with torch.profiler.profile(profile_memory=True) as profile:
        watcher.before_update(0, ["small", "large"], params)
    assert sum(event.self_cpu_memory_usage for event in profile.events()) == 40


def test_all_kinds_of_watch_share_one_read_back():
    ranged = Watch("range", range_start_inclusive=0, range_percentage_gt=50)
    watcher = Watcher([ranged, Watch("not_changed"), Watch("all_zero", "outputs"), Watch("spike")])
    x = [torch.zeros(4)]
    with measure.defer_on_cpu():
        before = measure.read_back_count()
        for target in "outputs", "loss", "grads":
            watcher.observe(target, 0, ["x"], x, scale=torch.tensor(2.0))
        watcher.before_update(0, ["x"], x)
        watcher.after_update(0, ["x"], x)
        assert measure.read_back_count() == before
        hits = watcher.evaluate()
        assert measure.read_back_count() == before + 1
    assert {hit.condition for hit in hits} == {"range", "not_changed", "all_zero"}


def test_a_routine_overflow_makes_no_noise():
    watches = [Watch(name) for name in ("has_nan", "has_inf", "overflow", "all_zero")]
    watcher = Watcher([*watches, Watch("spike", target="grads"), Watch("has_inf", target="loss")])
    watcher.observe("grads", 0, "ab", [torch.tensor([inf]), torch.tensor([inf - inf])])
    watcher.observe("loss", 0, ["loss"], [torch.tensor(inf)])
    assert [hit.target for hit in watcher.evaluate(overflowed=True)] == ["loss"]


def test_a_skipped_update_is_passed_over_and_its_copies_are_dropped():
    watcher, params = Watcher([Watch("not_changed")]), [torch.ones(2)]
    watcher.before_update(0, ["w"], params)
    watcher.discard_update()
    assert watcher.evaluate() == []
    watcher.after_update(1, ["w"], params)
    assert [hit.not_evaluated for hit in watcher.evaluate()] == ["there is no earlier value"]


def test_change_watches_with_different_tolerances():
    watcher = Watcher([Watch("not_changed", atol=a, match=m) for a, m in ((0, "*"), (2, "b"))])
    params = [torch.ones(2), torch.ones(2, dtype=torch.bfloat16), torch.ones(2)]
    watcher.before_update(0, "abc", params)
    params[0] += 1
    params[1] += 1
    watcher.after_update(0, "abc", params)
    assert {hit.name: hit.value for hit in watcher.evaluate()} == {"b": 1, "c": 0}


def test_a_module_that_runs_many_times_hits_once_a_step():
    watcher = Watcher([Watch("too_large", target="outputs", max_gt=1)])
    for value in 1.0, 2.0, 3.0:
        watcher.observe("outputs", 0, ["cell"], [torch.tensor([value])])
    assert [hit.value for hit in watcher.evaluate()] == [2]


def test_a_match_that_matches_nothing_warns_once_after_a_whole_step():
    forget_warnings()
    watcher = Watcher([Watch("has_nan", match=glob) for glob in ("fc.wieght", "fc.*", "later.*")])
    watcher.expect("grads", ["later.weight"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(3):
            watcher.observe("grads", step, ["fc.weight"], [torch.ones(1)])
            watcher.evaluate()
            assert len(caught) == min(step, 1)
            watcher.evaluate()
    [warning] = caught
    assert warning.category is GuardWarning
    assert "'fc.wieght'" in str(warning.message)
    assert "names like 'fc.weight'" in str(warning.message)


def test_plain_tensors_need_no_collective():
    watcher = Watcher([Watch("all_zero")])
    watcher.observe("grads", 0, ["x"], [torch.zeros(1)])
    assert len(watcher.evaluate(gather=lambda rows: pytest.fail("gathered"))) == 1

import copy
import json
import math
import pickle

import pytest
from omegaconf import OmegaConf

from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.watchpoints import Watch, parse_watches


@pytest.mark.parametrize(
    ("condition", "target", "parameters"),
    [
        ("has_nan", "grads", {}),
        ("init", "params", {"zero_percentage_ge": 100}),
        ("all_zero", "grads", {"zero_percentage_ge": 100}),
        ("change_too_large", "params", {"abs_mean_update_ratio_gt": 0.1, "epsilon": 1e-9}),
        ("change_too_small", "params", {"abs_mean_update_ratio_lt": 1e-4, "epsilon": 1e-9}),
        ("not_changed", "params", {"rtol": 1e-5, "atol": 1e-8, "equal_nan": False}),
        ("spike", "loss", {"factor": 5, "sigma": 6, "window": 50, "warmup": 10}),
    ],
)
def test_defaults(condition, target, parameters):
    watch = Watch(condition)
    assert (watch.target, watch.match, watch.action, watch.every) == (target, "*", "warn", 1)
    assert watch.parameters == parameters


def test_a_given_limit_replaces_the_default_one():
    assert Watch("init", max_gt=5).parameters == {"max_gt": 5}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"condition": "too_larg"}, "Did you mean 'too_large'"),
        ({"condition": "too_large", "max_tg": 1}, "no parameter 'max_tg'. Did you mean 'max_gt'"),
        ({"condition": "too_large", "max_lt": 1}, "no parameter 'max_lt'"),
        ({"condition": "has_nan", "traget": "loss"}, "Did you mean 'target'"),
        ({"condition": "has_nan", "target": "grad"}, "Did you mean 'grads'"),
        ({"condition": "has_nan", "action": "rase"}, "Did you mean 'raise'"),
        ({"condition": "has_nan", "every": 0}, "every=0"),
        ({"condition": "has_nan", "match": []}, "It takes a glob"),
        ({"condition": "too_large"}, "needs at least one of: abs_mean_gt"),
        ({"condition": "too_large", "max_gt": "big"}, "max_gt='big'"),
        ({"condition": "too_large", "max_gt": math.nan}, "max_gt=nan"),
        ({"condition": "all_zero", "zero_percentage_ge": 101}, "from 0 to 100"),
        ({"condition": "not_changed", "action": "skip"}, "only after the update"),
        ({"condition": "not_changed", "target": "grads"}, "cannot watch target='grads'"),
        ({"condition": "not_changed", "rtol": -1}, "of 0 or more"),
        ({"condition": "spike", "target": "params"}, "Valid choices: loss, grads"),
        ({"condition": "spike", "window": 5, "warmup": 6}, "must not exceed"),
        ({"condition": "range", "range_percentage_gt": 5}, "needs range_start_inclusive"),
        (
            {
                "condition": "range",
                "max_min_gt": 1,
                "range_start_inclusive": 2,
                "range_end_inclusive": 1,
            },
            "is above",
        ),
        ({"target": "loss"}, "needs the key 'condition'"),
        (3, "neither a Watch nor a mapping"),
    ],
)
def test_a_bad_watch_is_refused_with_its_place_and_cause(keys, message):
    with pytest.raises(OptionError, match=rf"watch\[1\]: .*{message}"):
        parse_watches("watch", [Watch("has_inf"), keys])


def test_every_spelling_gives_the_same_watch():
    watch = Watch("too_small", target="params", match="0", every=5, abs_mean_lt=1e-9)
    keys = {"condition": "too_small", "target": "params", "match": 0, "every": "5"}
    keys["abs_mean_lt"] = "1e-9"
    for value in watch, [watch], keys, [keys], OmegaConf.create([keys]):
        assert parse_watches("watch", value) == (watch,)
    assert parse_watches("watch", None) == ()
    assert parse_watches("watch", "has_nan") == (Watch("has_nan"),)


def test_a_watch_is_a_value():
    watch = Watch("range", match=["a", "b"], range_end_inclusive=1, range_percentage_lt=5)
    text = json.dumps(GuardConfig(watch=[watch]).to_dict(), allow_nan=False)
    copies = pickle.loads(pickle.dumps(watch)), copy.deepcopy(watch), eval(repr(watch))
    assert {watch, *copies, *GuardConfig(**json.loads(text)).watch} == {watch}
    assert watch != Watch("range", match=["a", "b"], range_end_inclusive=2, range_percentage_lt=5)
    with pytest.raises(AttributeError):
        watch.every = 2

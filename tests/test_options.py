import dataclasses
import functools
import inspect
from pathlib import Path

import hydra
import pytest
import yaml

import amp_guard
from amp_guard import GuardConfig

PRESETS = Path(__file__).parents[1] / "configs/guard"


def config(**options):
    return amp_guard.check(**options).config


def compose(*overrides):
    """An app that knows nothing of amp_guard: the installed plugin brings the presets."""
    with hydra.initialize(config_path=None, version_base="1.3"):
        return hydra.compose(overrides=list(overrides))


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("level", "Warn", 1),
        ("level", "1", 1),
        ("level", " ALL ", 3),
        ("level", "CHECK_NAN_INF_AND_ABORT", 0),
        ("depth", "Module", "module"),
        ("enabled", "false", False),
        ("skipped_ops", "log", ("log",)),
        ("skipped_ops", None, ()),
        ("skipped_modules", [0, "head"], ("0", "head")),
        ("steps", range(2, 5), (2, 5)),
        ("steps", ["2", "5"], (2, 5)),
        ("min_scale", "1e-3", 0.001),
        ("skip_bad_steps", "3", 3),
        ("dump_dir", Path("a/b"), "a/b"),
        ("dump_dir", "file:///tmp/a", "file:///tmp/a"),
        ("dump_dir", "simplecache::memory://a", "simplecache::memory://a"),
        ("from_dump", "memory://a/step-1-rank-0", "memory://a/step-1-rank-0"),
    ],
)
def test_options_as_people_type_them(key, typed, meant):
    assert getattr(config(**{key: typed}), key) == meant


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"levle": 1}, "'levle'.*level"),
        ({"level": "wran"}, "level='wran'.*warn"),
        ({"level": 4}, "level=4.*abort"),
        ({"level": False}, "enabled=false"),
        ({"depth": "ops"}, "depth='ops'.*op"),
        ({"steps": [5, 2]}, "start < stop"),
        ({"skip_bad_steps": -1}, "skip_bad_steps"),
        ({"min_scale": "small"}, "min_scale"),
        ({"skipped_ops": [1.5]}, "skipped_ops"),
        ({"dump_dir": "s4://bucket"}, "dump_dir='s4://bucket'.*not known"),
        ({"config": "default"}, "Hydra did not find"),
    ],
    ids=str,
)
@pytest.mark.parametrize("door", ["check", "NumericsGuard"])
def test_anything_else_is_refused_at_once(door, options, words):
    with pytest.raises(ValueError, match=words):
        getattr(amp_guard, door)(**options)


def test_keywords_win_over_a_config():
    for given in (GuardConfig(level=1, max_dumps=9), {"level": 1, "max_dumps": 9}):
        assert config(config=given, level=2) == GuardConfig(level=2, max_dumps=9)


def test_the_default_preset_lists_every_option_at_its_default():
    preset = yaml.safe_load((PRESETS / "default.yaml").read_text())
    assert {key for key in preset if key[0] != "_"} - {"defaults"} == {
        f.name for f in dataclasses.fields(GuardConfig)
    }
    assert config(config=preset) == GuardConfig()


def test_hydra_overrides_serve_the_callback_and_check():
    node = compose("+guard=default", "guard.level=1", "guard.skipped_ops=[log]").guard
    callback = hydra.utils.instantiate(node)
    assert isinstance(callback, amp_guard.NumericsGuard)
    assert callback.config == config(config=node) == GuardConfig(level=1, skipped_ops=["log"])


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [("debug", "depth", "op"), ("strict", "strict", True), ("disabled", "enabled", False)],
)
@pytest.mark.parametrize("place", ["guard", "callbacks.guard"])
def test_presets(preset, key, value, place):
    node = functools.reduce(getattr, place.split("."), compose(f"+guard@{place}={preset}"))
    assert getattr(hydra.utils.instantiate(node).config, key) == value


@pytest.mark.parametrize("door", ["check", "NumericsGuard", "NumericsGuardCallback"])
def test_every_option_is_a_keyword_parameter(door):
    parameters = inspect.signature(getattr(amp_guard, door)).parameters
    assert all(each.kind is not each.VAR_KEYWORD for each in parameters.values())
    assert {"config", "on_incident"} <= parameters.keys()
    for field in dataclasses.fields(GuardConfig):
        found = parameters[field.name]
        assert (found.kind, found.default) == (found.KEYWORD_ONLY, field.default)


def test_a_config_takes_its_fields_by_position_too():
    assert GuardConfig(True, "warn") == GuardConfig(level=1)

"""An app that is laid out as lightning-hydra-template is, and knows nothing of amp_guard."""

import logging
import sys
import warnings

import hydra
import pytest
from lightning.pytorch import Callback

import amp_guard
from tests.lightning_support import Lit, loader, trainer
from tests.support import FORWARD, batches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FILES = {
    "train.yaml": "defaults: [_self_, callbacks: default]\nhydra: {run: {dir: job}}",
    "callbacks/default.yaml": "defaults: [timer, _self_]",
    "callbacks/guarded.yaml": "defaults: [timer, /guard@guard: default, _self_]\nguard: {level: 1}",
    "callbacks/timer.yaml": "timer: {_target_: lightning.pytorch.callbacks.Timer}",
    "callbacks/none.yaml": "",
}


def fit(cfg):
    nodes = cfg.get("callbacks") or {}
    callbacks = [hydra.utils.instantiate(node) for node in nodes.values() if "_target_" in node]
    assert all(isinstance(each, Callback) for each in callbacks)
    model = Lit()
    trainer(*callbacks).fit(model, loader(batches(3, {1: FORWARD})))
    warnings.warn(f"weights finite: {amp_guard.all_finite(model.state_dict())}", stacklevel=1)


@pytest.fixture
def app(sandbox, monkeypatch):
    """Runs it through `hydra.main`, and returns what it and amp_guard warned of, in order."""
    for name, text in FILES.items():
        (sandbox / "configs" / name).parent.mkdir(parents=True, exist_ok=True)
        (sandbox / "configs" / name).write_text(text)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    # Hydra sets up the root logger.
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)

    def run(*overrides, task=fit):
        monkeypatch.setattr(sys, "argv", ["train.py", *overrides])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hydra.main(str(sandbox / "configs"), "train", version_base="1.3")(task)()
        said = (str(each.message) for each in caught)
        return [text for text in said if text.startswith(("amp_guard", "weights", "Callback"))]

    yield run
    for handler in logging.root.handlers:
        handler.close()


@pytest.mark.parametrize("others", ["default", "none"])
def test_the_recipe_guards_it(app, others):
    recipe = "+guard@callbacks.guard=default", "callbacks.guard.skip_bad_steps=1"
    assert app(f"callbacks={others}", *recipe) == ["weights finite: True"]


def test_an_abort_is_in_the_job_s_log(app, sandbox):
    with pytest.raises(amp_guard.NumericsError) as info:
        app("+guard@callbacks.guard=debug")
    [log] = sandbox.glob("job/*.log")
    assert log.read_text().count(info.value.incident.headline) == 1


def test_a_callbacks_file_can_name_a_preset(app, sandbox):
    assert app("callbacks=guarded") == ["weights finite: False"]
    assert "training goes on" in next(sandbox.glob("job/*.log")).read_text()


@pytest.mark.parametrize("preset", ["default", "strict"])
def test_a_node_that_nobody_builds_is_noticed_at_the_first_step(app, preset):
    notice, end = app(f"+guard={preset}")
    assert "at `guard`, but this app has not built it" in notice
    assert "+guard@callbacks.guard=default" in notice
    assert end == "weights finite: False"


def test_a_job_with_no_step_has_the_notice_at_its_end_unless_it_fails(app):
    def fails(cfg):
        raise KeyError("mine")

    with pytest.raises(KeyError):
        app("+guard=default", task=fails)
    assert len(app("+guard=default", task=lambda cfg: None)) == 1


def test_a_guard_that_is_off_is_not_missed(app):
    assert app("+guard=disabled") == ["weights finite: False"]


def test_check_counts_as_building_it(app):
    def guarded(cfg):
        with amp_guard.check(config=cfg.guard):
            fit(cfg)

    assert app("+guard=default", "guard.skip_bad_steps=1", task=guarded) == ["weights finite: True"]

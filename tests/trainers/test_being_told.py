"""The logger, `on_incident`, the stage, and the other ways to meet a plain loop's incident."""

import html
import logging
import random
import shutil

import pytest
import torch
from torch import nn

import amp_guard
from amp_guard import NumericsError
from tests.support import FORWARD, assert_same, batches, caught, net, torch_state, train


def told(caplog):
    return [record for record in caplog.records if hasattr(record, "incident")]


def refuse_a_nan():
    # The first use of torch.compile switches the default validation off for the whole process.
    torch.distributions.Normal(net()(batches(1, {0: FORWARD})[0][0]), 1.0, validate_args=True)


def evaluate(model, data):
    with torch.no_grad():
        for x, _ in data:
            model(x)


def test_an_abort_reaches_the_logger(caplog):
    with caught() as info:
        train(net(), batches(2, {1: FORWARD}))
    [record] = told(caplog)
    assert (record.name, record.levelno) == ("amp_guard", logging.ERROR)
    assert record.incident is info.value.incident
    assert record.getMessage() == f"amp_guard: {info.value}"


def test_a_note_on_the_user_s_error_is_told_too(caplog):
    heard = []
    with pytest.raises(ValueError, match="loc") as info, amp_guard.check(on_incident=heard.append):
        refuse_a_nan()
    assert [record.incident for record in told(caplog)] == heard
    assert heard[0].headline in info.value.__notes__[0]


@pytest.mark.parametrize("options", [{"level": 1}, {"skip_bad_steps": 1}], ids=str)
def test_every_incident_is_logged_and_heard(options, caplog):
    heard, scaler = [], torch.amp.GradScaler("cpu")
    with amp_guard.check(on_incident=heard.append, **options) as guard:
        train(net(), batches(6, dict.fromkeys((1, 3, 5), FORWARD)), scaler=scaler)
    assert [found.step for found in heard] == [1, 3, 5]
    assert [record.incident for record in told(caplog)] == heard == guard.incidents


def test_a_bare_console_gets_one_copy(monkeypatch, capsys):
    # pytest has handlers of its own, which a script has not.
    logger = logging.getLogger("amp_guard")
    with monkeypatch.context() as bare:
        bare.setattr(logger, "handlers", [])
        bare.setattr(logger, "propagate", False)
        with caught():
            train(net(), batches(1, {0: FORWARD}))
        with pytest.raises(ValueError, match="loc"), amp_guard.check():
            refuse_a_nan()
        assert capsys.readouterr().err == ""
        with amp_guard.check(level=1) as guard:
            train(net(), batches(1, {0: FORWARD}))
    assert capsys.readouterr().err.count(guard.incidents[0].headline) == 1


def test_the_hook_comes_before_the_raise_and_finds_the_dump_and_good_buffers():
    model, seen = net(norm=True), []

    def save(incident):
        seen.append(amp_guard.load_dump(incident.dump).incident.step)
        torch.save(model.state_dict(), "rescue.pt")

    with caught(on_incident=save):
        train(model, batches(3, {2: FORWARD}))
    assert seen == [2]
    assert amp_guard.all_finite(torch.load("rescue.pt"))


@pytest.mark.parametrize("options", [{"depth": "step"}, {"depth": "op"}, {"strict": True}], ids=str)
def test_torch_code_in_the_hook_is_not_checked_and_changes_nothing(options):
    def busy(incident):
        with torch.enable_grad():
            train(nn.Linear(4, 2), [(torch.rand(8, 4) * torch.nan, torch.zeros(8, 2))])
        finished.append(random.random())

    def run(hook):
        random.seed(0)
        model = net(dropout=0.3)
        with amp_guard.check(skip_bad_steps=1, on_incident=hook, **options) as guard:
            train(model, batches(4, {1: FORWARD}))
        return model.state_dict(), random.random(), len(guard.incidents), guard.run.step

    finished = []
    assert_same(run(busy), run(None))
    assert finished


def test_a_hook_that_raises_ends_nothing_and_hides_nothing():
    def broken(incident):
        raise ConnectionError("no chat today")

    guard = amp_guard.check(skip_bad_steps=1, on_incident=broken)
    warns = pytest.warns(
        amp_guard.GuardWarning, match="on_incident raised ConnectionError: no chat"
    )
    with warns, pytest.raises(NumericsError), guard:
        train(net(), batches(5, {1: FORWARD, 3: FORWARD, 4: FORWARD}))
    assert [found.skipped for found in guard.incidents] == [True, True, False]


def test_a_hook_can_exit():
    def leave(incident):
        raise SystemExit(3)

    with pytest.raises(SystemExit), amp_guard.check(level=1, on_incident=leave):
        train(model := net(), batches(2, {1: FORWARD}))
    assert amp_guard.all_finite(model.state_dict())


def test_nested_guards_call_each_hook_once():
    outer, inner = [], []
    with (
        amp_guard.check(on_incident=outer.append),
        amp_guard.check(on_incident=inner.append),
        amp_guard.check(level=1, on_incident=inner.append),
    ):
        train(net(), batches(1, {0: FORWARD}))
    assert (len(outer), len(inner)) == (1, 1)


def test_a_hook_must_be_callable():
    with pytest.raises(ValueError, match="on_incident='notify'"):
        amp_guard.check(on_incident="notify")


@pytest.mark.parametrize(
    ("trained", "training", "stage"),
    [(True, False, "validate"), (False, False, "predict"), (True, True, "train")],
)
def test_a_plain_loop_s_stage(trained, training, stage, depth):
    model = net()
    with caught(depth=depth) as info:
        train(model, batches(2 * trained))
        evaluate(model.train(training), batches(3, {1: FORWARD}))
    assert info.value.incident.stage == stage


def test_a_plain_loop_outlives_a_bad_validation_batch():
    def run(guard, validation):
        model = net(norm=True)
        with guard:
            for _ in range(2):
                train(model.train(), batches(2))
                evaluate(model.eval(), validation)
        return model.state_dict()

    guard = amp_guard.check(skip_bad_steps=1)
    assert_same(run(guard, batches(3, {1: FORWARD})), run(amp_guard.check(), batches(3)))
    assert [(found.step, found.stage) for found in guard.incidents] == [
        (2, "validate"),
        (4, "validate"),
    ]
    assert guard.metrics()["dropped_steps"] == 0
    with pytest.raises(NumericsError):
        run(guard, batches(20, dict.fromkeys(range(20), FORWARD)))


def test_check_decorates_a_function():
    guard, before = amp_guard.check(), torch_state()

    @guard
    def fit(bad, *, count):
        """Its own words."""
        return len(train(net(), batches(count, bad)))

    assert (fit.__name__, fit.__doc__, torch_state()) == ("fit", "Its own words.", before)
    assert fit({}, count=2) == 2
    with pytest.raises(NumericsError):
        fit({1: FORWARD}, count=2)
    assert fit({}, count=3) == 3
    assert [found.step for found in guard.incidents] == [1]


def test_what_it_cannot_decorate_is_refused():
    def generator():
        yield

    async def coroutine():
        pass

    for thing in generator, coroutine, nn.Linear, net():
        with pytest.raises(TypeError, match="plain function"):
            amp_guard.check()(thing)
    with pytest.raises(TypeError, match=r"@amp_guard.check\(\)"):
        amp_guard.check(train)


def test_a_notebook_shows_the_report_and_a_repr_is_one_line():
    from IPython.core.formatters import DisplayFormatter

    with caught() as info:
        train(nn.Sequential(net()), batches(1, {0: FORWARD}))
    found = info.value.incident
    found.notes.append("<script>alert(1)</script>")
    shown = DisplayFormatter().format(found)[0]
    assert shown["text/plain"] == repr(found) == f"<Incident: {found.headline}>"
    assert html.escape("gain = (x[:, :1] + 10).log()") in shown["text/html"]
    assert "<iframe sandbox" in shown["text/html"]
    assert "<script" not in shown["text/html"]
    shutil.rmtree(found.dump)
    assert found.headline in found._repr_html_()
    assert "<iframe" not in found._repr_html_()

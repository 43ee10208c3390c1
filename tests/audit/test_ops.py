"""`audit_steps` and `amp_guard.audit` name the same op and line, and pass ordinary rounding."""

import pytest
import torch

import amp_guard
from tests.audit.op_cases import FAULTS, HEALTHY, Case, tallied
from tests.support import line_of

pytestmark = pytest.mark.usefixtures("sandbox")


def alerts_of(case):
    optimizer = torch.optim.SGD(case.model.parameters(), lr=0.0)
    with amp_guard.check(audit_steps=0) as guard:
        with torch.autocast("cpu", case.dtype):
            loss = case.loss()
        loss.backward()
        optimizer.step()
    return guard.alerts


def findings_of(case):
    result = amp_guard.audit(case.model, case.loss, dtype=case.dtype)
    return [finding for finding in result.findings if finding.op]


@pytest.mark.parametrize("name", FAULTS)
def test_a_step_of_the_run_names_the_op_and_its_line(name):
    build, *expected = FAULTS[name]
    (alert,) = alerts_of(build(False))
    assert [alert.cause, alert.op, alert.module, line_of(alert)] == [*expected, name]
    assert "(tried" in alert.advice[0]


@pytest.mark.parametrize("name", FAULTS)
def test_the_audit_names_them_too(name):
    build, kind, *expected = FAULTS[name]
    (finding,) = findings_of(build(False))
    assert [finding.op, finding.module, line_of(finding)] == [*expected, name]
    assert finding.kind == ("overflow" if kind == "hidden_overflow" else kind)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fixed_twin_is_quiet(name):
    assert alerts_of(FAULTS[name][0](True)) == []


def test_a_buffer_is_cured_by_the_printed_line():
    case = FAULTS["counter_that_is_rebound"][0](False)
    (alert,) = alerts_of(case)
    exec(alert.advice[1].strip(), {"model": case.model})
    before = case.model.tally.seen
    case.loss()
    assert (case.model.tally.seen - before).tolist() == [8] * 4


def test_a_buffer_that_needs_more_than_its_dtype_gets_the_lines_too():
    def count(self, x):
        self.seen.lerp_(x[0], 0.001)

    (alert,) = alerts_of(tallied(count, fixed=False, start=20.0))
    assert alert.advice[0].startswith("keep `tally.seen` in float32 from where it is made, and")
    assert "(tried" in alert.advice[0]
    assert "lerp_" in alert.advice[1]


@pytest.mark.parametrize("name", HEALTHY)
def test_ordinary_rounding_is_no_finding(name):
    assert alerts_of(HEALTHY[name]()) == []


def test_the_first_cancellation_is_blamed_and_not_one_that_inherits_its_error():
    torch.manual_seed(0)
    model, window = torch.nn.Conv2d(1, 1, 3, padding=1), torch.ones(1, 1, 5, 5) / 25
    y = 0.8 + 0.03 * torch.randn(4, 1, 16, 16)

    def covariance(a, b):
        square, mean_a, mean_b = (torch.conv2d(each, window) for each in (a * b, a, b))
        return square - mean_a * mean_b  # covariance

    def structural_similarity():
        x = y + 0.05 * model(y - 0.8)
        variances = (covariance(x, x) + covariance(y, y) + 9e-4).clamp_min(1e-4)
        return 1 - ((2 * covariance(x, y) + 9e-4) / variances).mean()

    (alert,) = alerts_of(Case(model, structural_similarity))
    assert (alert.cause, line_of(alert)) == ("cancellation", "covariance")

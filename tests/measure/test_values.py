"""Single values, and the two numbers that ranks add up."""

import contextlib
import math

import numpy as np
import pytest
import torch

from amp_guard import measure
from tests.kernels.device import cuda_host_code, without_cupy
from tests.measure.kinds import Flattenable, Tagged, freed
from tests.measure.modes import CallLog, OpLog

NAN, INF = math.nan, math.inf
PLACES = {"host": contextlib.nullcontext, "cuda": cuda_host_code, "plain torch": without_cupy}
HOLDERS = {
    "float32": torch.tensor,
    "float64": lambda x: torch.tensor([[x]], dtype=torch.float64),
    "bfloat16": lambda x: torch.tensor([x], dtype=torch.bfloat16),
    "float16": lambda x: torch.tensor(x, dtype=torch.float16),
    "needs grad": lambda x: torch.tensor(x, requires_grad=True) * 1,
    "view": lambda x: torch.tensor([1.0, x])[1],
    "negative view": lambda x: torch.tensor(-x)._neg_view(),
    "subclass": lambda x: torch.tensor(x).as_subclass(Tagged),
    "wrapper": lambda x: Flattenable(torch.tensor(x)),
    "sparse": lambda x: torch.tensor([x]).to_sparse(),
}


@pytest.fixture(params=PLACES)
def place(request):
    with PLACES[request.param]():
        yield request.param


def summary(scans, tolerated=None, weights=None, flag=False):
    before = measure.read_back_count()
    with OpLog() as ops, CallLog() as calls:
        result = measure.summarize(scans, tolerated or {}, weights or {}, flag, "cpu")
    assert (ops.ops, calls.calls, measure.read_back_count()) == ([], [], before)
    assert (result.shape, result.dtype) == ((2,), torch.float64)
    assert not result[0] < 0
    return result.tolist()


@pytest.mark.parametrize("number", [-2.5, NAN, -INF])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_value(place, holder, number):
    tensor = HOLDERS[holder](number)
    with OpLog() as ops, CallLog() as calls:
        scan = measure.scan_value(tensor)
    assert (ops.ops, calls.calls, scan.ready, len(scan)) == ([], [], place == "host", 1)
    assert (summary([scan])[0] == 0) == math.isfinite(number)
    assert (summary([scan], {scan: [0]})[0] == 0) == (not math.isnan(number))
    np.testing.assert_equal(
        (scan.value, scan.peak, scan.finite, scan.peaks),
        (number, abs(number), math.isfinite(number), [abs(number)]),
    )
    assert type(scan.value) is float


@pytest.mark.usefixtures("place")
@pytest.mark.parametrize(
    ("number", "value"), [(3 - 4j, 5), (complex(INF, NAN), NAN), (complex(1, -INF), INF)]
)
def test_a_complex_value_is_its_magnitude(number, value):
    scan = measure.scan_value(torch.tensor(number).conj())
    assert (summary([scan])[0] == 0) == math.isfinite(value)
    np.testing.assert_equal(scan.value, value)


@pytest.mark.usefixtures("place")
def test_a_value_that_cannot_be_read():
    with pytest.warns(UserWarning, match="freed"):
        scans = [measure.scan_value(t) for t in (freed(), torch.ones((), device="meta"))]
    assert [(scan.value, list(scan.unchecked)) for scan in scans] == [(0, [0])] * 2


def test_a_value_is_one_private_copy():
    loss = torch.tensor(2.0, dtype=torch.float64)
    with cuda_host_code() as counters:
        scan = measure.scan_value(loss)
    assert (counters.calls, counters.launches) == (1, 0)
    loss.fill_(NAN)
    assert scan.value == 2


@pytest.mark.parametrize("scanner", [measure.scan_peaks, measure.scan_norms, measure.scan_stats])
@pytest.mark.parametrize("read_first", [False, True])
@pytest.mark.parametrize("unusual", [False, True])
@pytest.mark.usefixtures("place")
def test_the_first_number_is_zero_only_when_all_is_well(scanner, read_first, unusual):
    for bad in 1e300, -INF, NAN:
        tensors = [torch.ones(300_000), torch.arange(3), torch.ones(40_000).double(), torch.ones(0)]
        tensors[2][-1] = bad
        tensors += [torch.eye(3).to_sparse()] * unusual
        scan, other = scanner(tensors), measure.scan_peaks([torch.ones(2)])
        if read_first:
            measure.read_back([scan])
        assert (summary([other, scan])[0] == 0) == math.isfinite(bad)
        assert (summary([other, scan], {scan: [0, 1]})[0] == 0) == math.isfinite(bad)
        assert (summary([scan, other], {scan: [2]})[0] == 0) == (not math.isnan(bad))
        assert summary([other], flag=True) == [1, 0]


@pytest.mark.parametrize("scanner", [measure.scan_norms, measure.scan_stats])
@pytest.mark.usefixtures("place")
def test_the_second_number_weighs_the_squares(scanner):
    first = scanner([torch.full((1 << 19,), 2.0), torch.tensor([3.0, -4.0]).half()])
    second = scanner([torch.ones(0), torch.tensor([2.0]).expand(5), torch.eye(3).to_sparse()])
    masked = measure.scan_peaks([torch.tensor(-INF)])
    weights = {first: np.array([2.0**-19, 2]), second: np.array([9, 0.5, 1])}
    for read in [], [first], [second]:
        measure.read_back(read)
        result = summary([first, second, masked], {masked: [0]}, weights)
        assert result == [0, pytest.approx(4 + 50 + 10 + 3, rel=1e-4)]
    assert second.squares == pytest.approx([0, 20, 3])


def test_no_scans():
    assert summary([]) == summary([measure.scan_norms([])]) == [0, 0]


def test_a_vector_on_the_host_is_ready():
    scan = measure.scan_of(torch.tensor([1.0, -2.0]))
    assert (scan.ready, scan.rows.ravel().tolist()) == (True, [1, -2])
    with pytest.raises(ValueError, match="only rows"):
        _ = scan.finite


@pytest.mark.parametrize("context", [cuda_host_code, without_cupy])
def test_the_cost_of_a_step(context):
    tensors = [torch.ones(n + 1, dtype=(torch.half, torch.float)[n % 2]) for n in range(100)]
    tensors.append(torch.ones(100_000))
    loss = torch.tensor(-1.0)
    with context() as counters:
        scans = [measure.scan_value(loss), measure.scan_norms(tensors)]
        scans += [measure.scan_peaks(tensors) for _ in range(3)]
        total = measure.scan_of(measure.summarize(scans, {}, {}, False, "cpu"))
        assert counters.waits == 0
        measure.read_back([*scans, total])
        assert all(scan.finite for scan in scans)
        assert total.rows.ravel().tolist() == [0, 0]
    passes = 4 if context is cuda_host_code else 5
    assert counters.bytes_read == passes * sum(tensor.nbytes for tensor in tensors)
    assert (counters.waits, counters.launches) == (1, 4 if context is cuda_host_code else 0)
    assert counters.calls <= 80

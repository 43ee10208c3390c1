"""The CUDA source and its host code, run on the CPU through the shim."""

import contextlib
import types

import pytest
import torch

from amp_guard_kernels import cuda, formats, rows, table
from amp_guard_kernels.batch import describe
from amp_guard_kernels.cuda import launch
from tests.kernels import shim
from tests.kernels.oracle import run
from tests.kernels.suite import NORM, PEAK, STATS, KernelSuite, normal


@pytest.fixture
def backend():
    return shim.scan


class TestCudaOnCpu(KernelSuite):
    def test_more_pieces_than_threads(self, monkeypatch):
        monkeypatch.setattr(launch, "CUTS", table.Cuts(1024, 300))
        monkeypatch.setattr(launch, "MAGNITUDE_CUTS", table.Cuts(1024, 100, shared=True))
        self.check([normal(310_000).half()])


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([10], [("scan_stats", 1)]),
        ([10] * 200, [("scan_stats", 200)]),
        ([10, 3 * launch.PIECE_SIZE], [("scan_stats", 4), ("merge_stats", 2)]),
    ],
)
def test_any_batch_takes_at_most_two_launches(monkeypatch, sizes, expected):
    launches = []
    monkeypatch.setattr(shim, "launch", lambda name, blocks, _: launches.append((name, blocks)))
    run(shim.scan, STATS, [torch.zeros(size) for size in sizes])
    assert launches == expected


@pytest.mark.parametrize("job", [PEAK, NORM], ids=["peak", "norm"])
def test_peaks_and_norms_of_a_huge_model_take_one_launch_of_few_pieces(job):
    launches = []
    tensors = [torch.empty(size, device="meta") for size in [1 << 29] * 2 + [1 << 25, 4096] * 220]
    result, pieces = launch.queue_scan(
        job, describe(tensors), None, lambda _, blocks, __: launches.append(blocks)
    )
    assert launches == [len(result)] == [len(pieces.owners)]
    assert 2048 < len(result) <= 4096 + len(tensors)


def test_the_source_repeats_the_python_constants():
    source = launch.SOURCE.read_text()
    enums = source[source.index("enum Format") : source.index("constexpr int STATS_WIDTH")]
    known = {
        "NAN_" if name == "NAN" else name: value
        for module in (formats, rows, table, launch)
        for name, value in vars(module).items()
    }
    names = [word for word in enums.replace(",", " ").split() if word.isupper()]
    assert len(names) > 50
    checks = "".join(f"static_assert({name} == {known[name]});\n" for name in names)
    shim.compile_with_shim("-fsyntax-only", "-xc++", "-", source=f'#include "shim.cpp"\n{checks}')


def test_launches_go_to_the_device_and_stream_of_torch(monkeypatch):
    """CuPy's real stream wrapper, with stand-ins for the calls that need a driver."""
    cupy = pytest.importorskip("cupy")
    events = []

    @contextlib.contextmanager
    def device(index):
        events.append("enter")
        yield
        events.append("exit")

    def kernel(name):
        def call(grid, block, arguments, *, stream):
            events.append((name, block, stream.ptr))
            shim.launch(name, *grid, *arguments)

        return call

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=64)
    )
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda _: events.append("set"))
    monkeypatch.setattr(cuda, "_kernel", kernel)
    assert run(cuda.scan, PEAK, [torch.tensor([1.0, -3.0])]).tolist() == [[3.0]]
    assert events == ["enter", "set", ("scan_peak", (256,), 64), "exit"]

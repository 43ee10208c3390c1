import functools
import math
import mmap
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from amp_guard.measure import stats_of_row
from amp_guard_kernels import cpu
from amp_guard_kernels.cpu import team
from amp_guard_kernels.formats import CODES, FLOAT_CODES
from tests.kernels.oracle import expected_rows, run
from tests.kernels.suite import JOBS, PEAK, STATS, KernelSuite, any_bits, normal
from tests.measure.modes import OpLog


@pytest.fixture
def backend():
    return cpu.scan


class TestCpu(KernelSuite):
    pass


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", FLOAT_CODES, ids=str)
def test_the_direct_peak_agrees_with_the_reference(dtype):
    for size in 1, 2, 31, 600, 3000:
        tensor = any_bits(size, dtype, seed=size)
        actual = cpu.load_peak()(tensor.data_ptr(), size, CODES[dtype])
        np.testing.assert_allclose(actual, expected_rows(PEAK, [tensor])[0, 0], rtol=1e-15)


def test_the_peak_reads_every_position():
    tensor = torch.zeros(1500, dtype=torch.float16)
    for position in range(len(tensor)):
        tensor[position] = -3
        assert cpu.load_peak()(tensor.data_ptr(), len(tensor), CODES[tensor.dtype]) == 3
        tensor[position] = 0


@pytest.fixture(params=["torch's threads", "own threads"])
def own_threads(request, monkeypatch):
    if request.param == "own threads":
        monkeypatch.setattr(team, "_entry_point", lambda: None)
    return team._entry_point() is None


def test_threads_do_not_change_a_result(set_threads, own_threads):
    tensors = [normal(3_000_001).float(), normal(10).half(), normal(2000, 900).bfloat16()[:, 1:]]
    for job in JOBS:
        set_threads(1)
        serial = run(cpu.scan, job, tensors)
        set_threads(3)
        np.testing.assert_array_equal(run(cpu.scan, job, tensors), serial)
        assert torch.get_num_threads() == 3
    workers = [thread for thread in threading.enumerate() if thread.name == "amp_guard"]
    assert len(workers) >= 2 or not own_threads
    assert all(worker.daemon for worker in workers)


def test_an_error_on_torch_threads_is_not_lost(monkeypatch):
    if team._entry_point() is None:
        pytest.skip("torch has no OpenMP threads to share")
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    with pytest.raises(ValueError, match="invalid literal"):
        team.run(functools.partial(int, "x"), torch.get_num_threads())


@pytest.mark.usefixtures("own_threads")
def test_callers_on_several_threads(set_threads):
    set_threads(2)
    tensors = [torch.full((1 << 21,), float(n)) for n in range(4)] * 5
    with ThreadPoolExecutor(4) as pool:
        peaks = list(pool.map(lambda tensor: run(cpu.scan, PEAK, [tensor])[0, 0], tensors))
    assert peaks == [0, 1, 2, 3] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's shared zero page")
def test_more_elements_than_32_bits_can_index():
    size = 2**31 + 5000
    memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)  # untouched pages take no memory
    memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.float16)
    tensor[-1], tensor[2**31 + 1] = -7, math.inf
    stats = stats_of_row(run(cpu.scan, STATS, [tensor])[0])
    assert (stats.numel, stats.num_zero, stats.num_pos_inf, stats.min) == (size, size - 2, 1, -7)
    assert run(cpu.scan, PEAK, [tensor])[0, 0] == math.inf


def test_memory_does_not_grow_with_the_tensor():
    view = torch.zeros(1 << 12, 1 << 12)[:, ::2]
    run(cpu.scan, STATS, [view])
    tracemalloc.start()
    try:
        with OpLog() as log:  # torch's allocations are not traced, but each takes an op
            run(cpu.scan, STATS, [view])
        most = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert most < 1 << 16
    assert log.ops == []


_ON_A_BARE_CPU = """
import numba.core.caching, torch
numba.core.caching.CacheImpl._locator_classes = []  # as when no cache folder is writable
from amp_guard_kernels import cpu
from tests.kernels.suite import STATS, KernelSuite
suite = KernelSuite()
suite.backend = cpu.scan
every = torch.arange(1 << 16).to(torch.int16).view(torch.float16)
suite.check([*every.chunk(64), torch.randn(5000), torch.randn(5000).bfloat16()], [STATS])
print(cpu.stats.scan_stats.stats.cache_path)
"""


def test_a_cpu_with_no_extensions_and_no_writable_cache(monkeypatch, pytestconfig):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    command = [sys.executable, "-c", _ON_A_BARE_CPU]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert (done.returncode, done.stdout.strip()) == (0, "None"), done.stderr

"""The benchmarks run and print their rows. Nothing here looks at a time."""

import sys
import warnings

import pytest
import torch

import amp_guard
from benchmarks import gpu, gpu_scan, growth, host, step


def rows_of(printed):
    lines = [line for line in printed.splitlines() if line.startswith("| ")]
    header, _, *rows = (line[2:-2].split(" | ") for line in lines)
    assert header == gpu_scan.HEADER
    assert all(len(row) == len(header) for row in rows)
    return rows


def test_the_gpu_benchmark_has_a_dry_run(capfd):
    code = gpu.main(["--dry-run", "--only", "scans", "launch_bound", "without_cupy"])
    printed = capfd.readouterr()
    assert code == 0, printed.err
    rows = rows_of(printed.out)
    idle = ": idle from the wait to the update"
    assert [row[0] for row in rows] == [
        "Scans",
        *(f"Launch-bound step, perceptron{end}" for end in ("", ": `isfinite` by hand", idle)),
        *(
            f"Tiny GPT-2 step, 8 x 4 tokens, {dtype}, without CuPy{end}"
            for dtype in ("float16", "bfloat16")
            for end in ("", idle)
        ),
    ]
    assert {row[3] for row in rows} == {"-"}


def test_the_gpu_benchmark_survives_failing_parts(capfd, monkeypatch):
    programs = {
        "tests": "print('1 failed'); raise SystemExit(1)",
        "scans": "print('| early | row | - | - |'); raise RuntimeError('no kernel')",
        "step": "import os; os._exit(139)",
        "launch_bound": "print('| late | row | - | - |')",
        "without_cupy": "",
        "sanitizer": "print('0 errors')",
    }
    monkeypatch.setattr(gpu, "command_for", lambda part, _: [sys.executable, "-c", programs[part]])
    assert gpu.main(["--dry-run", "--sanitizer"]) == 1
    assert [row[:2] for row in rows_of(capfd.readouterr().out)] == [
        ["GPU tests", "failed (exit code 1) 1 failed"],
        ["early", "row"],
        ["scans", "failed (exit code 1) RuntimeError: no kernel"],
        ["step", "failed (exit code 139)"],
        ["late", "row"],
        ["GPU tests under compute-sanitizer", "0 errors"],
    ]


def test_a_part_fails_if_the_guard_fell_back(capsys, monkeypatch):
    def rows(device):
        warnings.warn("the kernels cannot run", amp_guard.GuardWarning, stacklevel=1)
        yield ["a", "b", "c", "d"]

    monkeypatch.setitem(gpu.BENCHMARKS, "step", rows)
    with pytest.raises(SystemExit, match="the kernels cannot run"):
        gpu.measure_part("step", "cpu")
    assert capsys.readouterr().out == "| a | b | c | d |\n"


@pytest.mark.parametrize(("name", "waits"), [("perceptron", "1"), ("rollout", "-")])
def test_a_host_workload_fills_its_row(name, waits, sandbox):
    cells = dict(zip(host.HEADER, host.row(name, "cpu", rounds=2, steps=1), strict=True))
    assert (cells["Workload"], cells["Waits"]) == (name, waits)


def test_candidates_take_turns_in_blocks():
    calls = []
    candidates = {name: step.Candidate(lambda name=name: calls.append(name)) for name in "ab"}
    step.compare_steps(candidates, rounds=1, steps=2, average=len)
    assert "".join(calls) == "aaabbb" + "bbbaaa"


@pytest.mark.parametrize("name", growth.WORKLOADS)
def test_a_growth_workload_fills_its_row(name, sandbox):
    cells = dict(zip(growth.HEADER, growth.row(name, size=2, rounds=1), strict=True))
    assert (cells["Grows in"], cells["Sizes"]) == (name, "2, 20")


def test_growth_counts_tensors_in_the_memory(sandbox):
    kept = []

    def work(size):
        return growth.Work([torch.nn.Linear(1, 1)], lambda: kept.append(torch.ones(size)))

    small = growth.memory_of(work, 1, guarded=False)
    assert growth.memory_of(work, 2**20, guarded=False) - small > 2**22


@pytest.mark.parametrize(
    ("small", "large", "linear"),
    [
        ((10, 12), (100, 120), True),
        ((10, 12), (100, 300), False),
        # Next to nothing, or less, is noise at the small size, and no base for a ratio.
        ((10, 10.01), (100, 105), True),
        ((10, 9), (100, 105), True),
        ((10, 9), (100, 200), False),
    ],
)
def test_growth_tells_linear_from_quadratic(small, large, linear):
    assert (growth.growth(growth.Cost(*small), growth.Cost(*large)) <= growth.LIMIT) == linear

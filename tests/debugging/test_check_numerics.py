"""`check_numerics`. The expected values and lines are what paddlepaddle 3.3.1 gave on a CPU."""

import pickle
from math import inf, nan

import pytest
import torch

from amp_guard import NumericsError, debugging
from amp_guard._check_numerics import check_numerics
from amp_guard.debugging import DebugMode
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.notices import GuardWarning

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
    "": torch.float8_e4m3fn,
}
AGREES_WITH_PADDLE = [
    ([1, 0, 3], "fp32", [0, 0, 1], "3.000000e+00 0.000000e+00 1.333333e+00"),
    ([0, -0.0, 2], "fp32", [0, 0, 2], "2.000000e+00 0.000000e+00 6.666667e-01"),
    ([1, nan, 3], "fp32", [1, 0, 0], "3.000000e+00 1.000000e+00 nan"),
    ([1, inf, 3], "fp32", [0, 1, 0], "inf 1.000000e+00 inf"),
    ([1, -inf], "fp32", [0, 1, 0], "1.000000e+00 -inf -inf"),
    ([1, nan, inf, 0], "fp32", [1, 1, 1], "inf 0.000000e+00 nan"),
    ([nan, nan], "fp32", [2, 0, 0], "nan nan nan"),
    ([0.2, nan, 0.28867513], "fp32", [1, 0, 0], "2.886751e-01 2.000000e-01 nan"),
    (5, "fp32", [0, 0, 0], "5.000000e+00 5.000000e+00 5.000000e+00"),
    ([1e-45, 0], "fp32", [0, 0, 1], "1.401298e-45 0.000000e+00 0.000000e+00"),
    ([3e38, 3e38], "fp32", [0, 0, 0], "3.000000e+38 3.000000e+38 3.000000e+38"),
    ([65504, 1], "fp16", [0, 0, 0], "6.550400e+04 1.000000e+00 3.275250e+04"),
    ([1, inf], "bf16", [0, 1, 0], "inf 1.000000e+00 inf"),
    ([1e300, 1], "fp64", [0, 0, 0], "inf 1.000000e+00 inf"),
    ([1, 2], "", [0, 0, 0], "2.000000e+00 1.000000e+00 1.500000e+00"),
]
DIFFERS_FROM_PADDLE = [
    # Paddle lets a NaN into max and min if it stands first.
    ([nan, 1, 3], "fp32", [1, 0, 0], "3.000000e+00 1.000000e+00 nan"),
    # Paddle prints the sign that the processor gave the NaN: `-nan` on x86.
    ([1, -inf, inf], "fp32", [0, 2, 0], "inf -inf nan"),
]


@pytest.mark.parametrize(
    ("values", "dtype", "counts", "numbers"), AGREES_WITH_PADDLE + DIFFERS_FROM_PADDLE
)
def test_counts_values_and_line(values, dtype, counts, numbers, lines):
    tensor = torch.tensor(values, dtype=torch.float64).to(DTYPES[dtype])
    stats, found = debugging.check_numerics(tensor, "op", "v", DebugMode.CHECK_ALL)
    assert (stats.dtype, found.dtype) == (torch.int64, torch.float32)
    assert stats.tolist() == counts
    assert [f"{value:e}" for value in found.tolist()] == numbers.split()
    place = f"in [device=cpu, op=op, tensor=v, dtype={dtype}], numel={tensor.numel()}"
    if any(counts[:2]):
        place = f"[ERROR] {place}, num_nan={counts[0]}, num_inf={counts[1]}"
    tail = "num_zero={}, max={}, min={}, mean={}".format(counts[2], *numbers.split())
    assert lines() == [f"[PRECISION] {place}, {tail}"]


def test_an_empty_tensor_gives_zeros_and_no_line(lines):
    stats, values = check_numerics(torch.empty(0), level=3)
    assert stats.tolist() == values.tolist() == [0, 0, 0]
    assert lines() == []


@pytest.mark.parametrize("count", [10**6, 2**25])  # Paddle: 1.009039 and 0.5
def test_the_mean_of_many_ones_is_one(count):
    assert check_numerics(torch.ones(count))[1].tolist() == [1, 1, 1]


def test_dtypes_that_paddle_cannot_check():
    stats, values = check_numerics(torch.tensor([0, 4], dtype=torch.int32))
    assert (stats.tolist(), values.tolist()) == ([0, 0, 1], [4, 0, 2])
    assert check_numerics(torch.tensor([3 + 4j, 1]))[1].tolist() == [5, 1, 3]
    assert check_numerics(torch.tensor([1j, nan]), level=1)[0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("value", "dtype", "first_level"),
    [
        (inf, "fp32", 1),
        (65505, "fp32", 2),
        (-65505, "fp32", 2),
        (65504, "fp32", 3),
        (1e-10, "fp32", 3),
        # Paddle's level 2 passes over these two, which would not fit float16 either.
        (1e6, "fp64", 2),
        (1e6, "bf16", 2),
    ],
)
def test_each_level_logs_more(value, dtype, first_level, lines):
    for level in 1, 2, 3:
        check_numerics(torch.tensor([value], dtype=DTYPES[dtype]), str(level), level=level)
    assert [line.split("op=")[1][0] for line in lines()] == list("123"[first_level - 1 :])


def test_level_0_logs_and_then_raises(tmp_path, lines):
    with pytest.raises(NumericsError) as caught:
        check_numerics(torch.tensor([1, nan, inf, 0]), "op", "v", output_dir=tmp_path / "logs")
    assert str(caught.value) == (
        "There are NAN or INF (num_nan=1, num_inf=1, num_zero=1) "
        "in [device=cpu, op=op, tensor=v, dtype=fp32]."
    )
    line = (
        "[PRECISION] [ERROR] in [device=cpu, op=op, tensor=v, dtype=fp32], numel=4, "
        "num_nan=1, num_inf=1, num_zero=1, max=inf, min=0.000000e+00, mean=nan"
    )
    assert lines() == (tmp_path / "logs" / "worker_cpu").read_text().splitlines() == [line]
    incident = pickle.loads(pickle.dumps(caught.value)).incident
    assert (incident.op, incident.file) == ("op", __file__)


def test_the_file_is_appended_to_and_is_written_only_on_request(tmp_path):
    check_numerics(torch.ones(1), level="all")
    check_numerics(torch.ones(1), output_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
    for _ in range(2):
        check_numerics(torch.ones(1), level="all", output_dir=tmp_path)
    assert len((tmp_path / "worker_cpu").read_text().splitlines()) == 2


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, lines):
    (tmp_path / "taken").touch()
    with pytest.warns(GuardWarning, match="cannot write the log in .*taken"):
        check_numerics(torch.ones(1), level=3, output_dir=tmp_path / "taken")
    assert len(lines()) == 1


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a tensor, not list"):
        check_numerics([1.0])
    with pytest.raises(OptionError, match="debug_mode=4 is not valid"):
        debugging.check_numerics(torch.ones(1), "op", "v", 4)

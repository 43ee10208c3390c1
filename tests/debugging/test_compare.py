"""`compare_accuracy` on made-up logs, and on two in `logs/` that paddlepaddle 3.3.1 wrote."""

import csv
from math import inf, nan
from pathlib import Path

import openpyxl
import pytest
import torch

from amp_guard._check_numerics import check_numerics
from amp_guard.debugging import compare_accuracy
from amp_guard.vocabulary.errors import DumpError, OptionError
from amp_guard.vocabulary.notices import GuardWarning

# One SGD step of a linear layer whose output, 90,002, the second run casts to float16.
PADDLE = [Path(__file__).parent / "logs" / name for name in ("paddle_fp32", "paddle_fp16")]


def compare(first, second, output="out.csv", **options):
    """Each log is a list of `(op, values)`."""
    for folder, log, dtype in ("a", first, torch.float32), ("b", second, torch.float16):
        for op, values in log:
            check_numerics(torch.tensor(values).to(dtype), op, "fc", level=3, output_dir=folder)
    return compare_accuracy("a", "b", output, **options)


def test_paddles_own_logs_part_at_the_cast(capsys):
    comparison = compare_accuracy(*PADDLE, "out.csv")
    assert [row.op for row in comparison.abnormal] == ["cast", "cast", "sqrt", "mean"]
    assert sum(bool(row.reference and row.low) for row in comparison.rows) == 12
    assert capsys.readouterr().out.splitlines() == [
        "4 of 14 rows are abnormal: out.csv",
        "The runs first part at cast: 1 inf",
        "Abnormal op types: cast, sqrt, mean",
    ]
    with open("out.csv", newline="") as file:
        rows = {row["op_type"]: row for row in csv.DictReader(file)}
    assert (rows["sqrt"]["fp32_max"], rows["sqrt"]["low_max"]) == ("300.0033", "inf")
    assert (rows["sqrt_grad"]["fp32_num_zero"], rows["sqrt_grad"]["low_num_zero"]) == ("0", "1")


def test_the_workbook_marks_the_abnormal_rows():
    compare_accuracy(*PADDLE, "new/out.xlsx")
    header, *rows = openpyxl.load_workbook("new/out.xlsx")["worker_cpu"].rows
    rows = [dict(zip((cell.value for cell in header), row, strict=True)) for row in rows]
    marked = [row["op_type"].value for row in rows if row["op_type"].fill.patternType]
    assert marked == ["cast", "cast", "sqrt", "mean"]
    assert (rows[0]["fp32_max"].value, rows[0]["max_ratio"].value) == (90002, 1)


@pytest.mark.parametrize(
    ("op", "first", "second", "reasons"),
    [
        ("mm", [1, 100.0], [1, 104], ()),
        ("mm", [1, 100.0], [1, 106], ("range 1 .. 106 (float32: 1 .. 100)",)),
        ("mm", [1, 7e4], [1, inf], ("1 inf", "70000 does not fit float16")),
        ("mm", [1, 2.0], [1, nan], ("1 NaN",)),
        ("mm", [1, nan], [1, 2], ("1 NaN in float32 only",)),
        ("mm", [1e-9, 2e-9], [0, 0], ("2 of 2 non-zero values became 0",)),
        ("masked_fill", [1, -inf], [1, -inf], ()),
        ("masked_fill", [1, torch.finfo().min], [1, -65504], ()),
        ("mm_grad", [1, 2.0], [1024, 2048], ()),
        ("mm_grad", [1, 2.0], [512, 1024], ("range 512 .. 1024 (float32: 1 .. 2)",)),
        ("mm_grad", [1, 64.0], [1024, inf], ("1 inf", "64 x 1024 does not fit float16")),
    ],
)
def test_what_counts_as_parting(op, first, second, reasons):
    [row] = compare([(op, first)], [(op, second)], loss_scale=1024).rows
    assert row.reasons == reasons


def test_casts_and_a_skipped_update_do_not_shift_the_pairs():
    def step(size, cast=(), update=True):
        ops = [*cast, "add", *cast, "mm", "mm_grad", *cast, "add_grad"] + ["add"] * update
        return [(op, [float(size)]) for op in ops]

    first = step(100) + step(200) + step(400)
    cast = ["_to_copy"]
    comparison = compare(first, step(100, cast, update=False) + step(200, cast) + step(400, cast))
    assert comparison.abnormal == []
    assert [row.reference.line for row in comparison.rows if row.low is None] == [5]


def test_a_cast_of_a_mask_that_both_runs_have_is_not_abnormal():
    mask = ("full", [0, -inf])
    assert compare([mask], [mask, ("_to_copy", [0, -inf])]).abnormal == []


def test_files_pair_by_name_and_each_gets_a_sheet():
    text = (PADDLE[0] / "worker_cpu").read_text()
    for path in "a/worker_gpu.0", "a/worker_gpu.1", "a/worker_cpu", "b/worker_gpu.0":
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)
    Path("b/worker_gpu.1").write_text(f"some console output\n{text}[PRECISION] in [dev")
    with pytest.warns(GuardWarning, match="worker_cpu, which is not compared"):
        assert compare_accuracy("a", "b", "out.xlsx").abnormal == []
    assert openpyxl.load_workbook("out.xlsx").sheetnames == ["worker_gpu.0", "worker_gpu.1"]


def test_a_name_never_becomes_a_formula():
    compare([("=1+1", [1.0])], [("=1+1", [1.0])]).write("out.xlsx")
    assert "'=1+1" in Path("out.csv").read_text()
    assert openpyxl.load_workbook("out.xlsx").active["A2"].data_type == "s"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no worker_\\* log in this folder"),
        ("hello\n", "no \\[PRECISION\\] line"),
        ("\n[PRECISION] in [device=cpu]\n", "line 2 is not a valid"),
        (
            "[PRECISION] in [device=cpu, op=other, tensor=, dtype=fp16], numel=1, num_zero=0, "
            "max=1, min=1, mean=1\n",
            "no line pairs",
        ),
    ],
)
def test_a_log_that_cannot_be_compared_is_named(content, message):
    Path("b").mkdir()
    if content:
        Path("b/worker_cpu").write_text(content)
    with pytest.raises(DumpError, match=f"^b.*: {message}"):
        compare_accuracy(PADDLE[0], "b", "out.csv")
    assert not Path("out.csv").exists()


def test_bad_arguments():
    with pytest.raises(DumpError, match="missing: No such file"):
        compare_accuracy("missing", PADDLE[1], "out.csv")
    with pytest.raises(OptionError, match=r"must end in \.xlsx or \.csv"):
        compare_accuracy(*PADDLE, "out.txt")
    with pytest.raises(OptionError, match="loss_scale=0"):
        compare_accuracy(*PADDLE, "out.csv", loss_scale=0)
    with pytest.raises(OptionError, match="statistics only"):
        compare_accuracy(*PADDLE, "out.csv", dump_all_tensors=True)

"""Paddle's spellings of `check_numerics` and of the log comparison."""

import os
from pathlib import Path

from torch import Tensor

from amp_guard import _check_numerics
from amp_guard.debugging._config import DebugMode
from amp_guard.evidence.compare import Comparison, compare_logs, tables
from amp_guard.vocabulary.errors import OptionError
from amp_guard.vocabulary.options import parse_level


def check_numerics(
    tensor: Tensor,
    op_type: str,
    var_name: str,
    debug_mode: DebugMode | int | str = DebugMode.CHECK_NAN_INF_AND_ABORT,
) -> tuple[Tensor, Tensor]:
    """`amp_guard.check_numerics`: int64 `[nan, inf, zero]` and float32 `[max, min, mean]`."""
    level = parse_level("debug_mode", debug_mode)
    return _check_numerics.check_numerics(tensor, op_type, var_name, level)


def compare_accuracy(
    dump_path: str | os.PathLike[str],
    another_dump_path: str | os.PathLike[str],
    output_filename: str | os.PathLike[str],
    loss_scale: float = 1,
    dump_all_tensors: bool = False,
) -> Comparison:
    """Compare a float32 run's `CHECK_ALL` logs with a low-precision run's, into .xlsx or .csv.

    Either folder may have been written by Paddle. `loss_scale` is the second run's. Prints where
    the runs first part, and returns the table, with `.rows` and `.abnormal`.
    """
    if dump_all_tensors:
        raise OptionError("dump_all_tensors=True is not supported: the logs hold statistics only.")
    tables.check_ending(Path(output_filename))
    comparison = compare_logs(dump_path, another_dump_path, loss_scale)
    comparison.write(output_filename)
    abnormal = comparison.abnormal
    print(f"{len(abnormal):,} of {len(comparison.rows):,} rows are abnormal: {output_filename}")
    if abnormal:
        first = abnormal[0]
        print(f"The runs first part at {first.place}: {'; '.join(first.reasons)}")
        print("Abnormal op types:", ", ".join(dict.fromkeys(row.op for row in abnormal)))
    return comparison

"""Statistics lines and `worker_*` files in the format of PaddlePaddle's tensor checker."""

import contextlib
import logging
import math
from typing import TextIO

import numpy as np
import torch

from amp_guard.evidence.location import locate, reason_for
from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.stats import TensorStats

_DTYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_WIDER_THAN_FLOAT16 = (torch.bfloat16, torch.float32, torch.float64)


def paddle_values(stats: TensorStats) -> tuple[float, float, float]:
    """Max, min and mean as float32. Inf takes part in all three; NaN makes the mean NaN."""
    if not stats.numel:
        return 0.0, 0.0, 0.0
    infinities = [math.inf] * bool(stats.num_pos_inf) + [-math.inf] * bool(stats.num_neg_inf)
    ends = [end for end in (stats.max, stats.min) if end is not None] + infinities
    mean = math.nan if stats.num_nan else (stats.mean or 0.0) + sum(infinities)
    values = [max(ends, default=math.nan), min(ends, default=math.nan), mean]
    with np.errstate(all="ignore"):
        high, low, mean = np.array(values, np.float64).astype(np.float32).tolist()
    return high, low, mean


def place(op: str, name: str, dtype: torch.dtype, device: torch.device) -> str:
    """`[device=cpu, op=log, tensor=, dtype=fp32]`."""
    where = "cpu" if device.type == "cpu" else f"{_kind(device)}:{device.index or 0}"
    return f"[device={where}, op={op}, tensor={name}, dtype={_DTYPES.get(dtype, '')}]"


def _kind(device: torch.device) -> str:
    return "gpu" if device.type == "cuda" else device.type


def format_line(where: str, stats: TensorStats) -> str:
    high, low, mean = paddle_values(stats)
    tail = f"num_zero={stats.num_zero}, max={high:e}, min={low:e}, mean={mean:e}"
    if stats.finite:
        return f"[PRECISION] in {where}, numel={stats.numel}, {tail}"
    counts = f"num_nan={stats.num_nan}, num_inf={stats.num_inf}"
    return f"[PRECISION] [ERROR] in {where}, numel={stats.numel}, {counts}, {tail}"


class PaddleLog:
    """Sends the lines that `level` asks for to the logger, and to files in `folder`."""

    def __init__(self, level: int, folder: str | None, rank: int = 0) -> None:
        self._level = level
        self._folder = folder
        self._rank = rank
        self._files: dict[str, TextIO] = {}
        self._open_files = contextlib.ExitStack()

    def write(
        self, op: str, name: str, dtype: torch.dtype, device: torch.device, stats: TensorStats
    ) -> None:
        if not self._wanted(dtype, stats):
            return
        line = format_line(place(op, name, dtype, device), stats)
        # Not INFO, which Python drops by default: these lines were asked for.
        logger.log(logging.WARNING if stats.finite else logging.ERROR, "%s", line)
        if self._folder is None:
            return
        try:
            self._file(self._folder, device).write(line + "\n")
        except Exception as error:
            self._give_up(error)
            self.close()

    def close(self) -> None:
        """A later `write` opens the files again."""
        self._files.clear()
        try:
            self._open_files.close()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        folder, self._folder = self._folder, None
        if folder is not None:
            message = f"cannot write the log in {folder} ({reason_for(error)})"
            warn_once(f"{message}; its lines still go to the amp_guard logger.")

    def _wanted(self, dtype: torch.dtype, stats: TensorStats) -> bool:
        if not stats.finite:
            return True
        if stats.peak is None or not (dtype.is_floating_point or dtype.is_complex):
            return False
        too_wide = dtype in _WIDER_THAN_FLOAT16 and stats.peak > FLOAT16_MAX
        return self._level >= 3 or (self._level == 2 and too_wide)

    def _file(self, folder: str, device: torch.device) -> TextIO:
        name = (
            "worker_cpu" if device.type == "cpu" else f"worker_{_kind(device)}.{device.index or 0}"
        )
        # Paddle names a file for its device alone, which ranks on a CPU or on two hosts share.
        name += f".rank{self._rank}" if self._rank else ""
        if name not in self._files:
            self._files[name] = self._open_files.enter_context((locate(folder) / name).appending())
        return self._files[name]

"""The lines and `worker_*` files for single tensors, in the format of Paddle's tensor checker."""

import contextlib
import logging
import math
from collections.abc import Sequence
from typing import TextIO

import numpy as np
import torch

from amp_guard.evidence.location import locate, reason_for
from amp_guard.measure import Scan, read_back
from amp_guard.trace.events import OpEvent
from amp_guard.vocabulary.names import FLOAT16_MAX
from amp_guard.vocabulary.notices import logger, warn_once
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.stats import TensorStats

_DTYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
_WIDER_THAN_FLOAT16 = (torch.bfloat16, torch.float32, torch.float64)
_Tensor = tuple[str, torch.dtype, torch.device]


def paddle_values(stats: TensorStats) -> tuple[float, float, float]:
    """Return max, min and mean as float32. Inf takes part in all three; NaN makes the mean NaN."""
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
    """Return `[device=cpu, op=log, tensor=, dtype=fp32]`."""
    where = _device_name(device)
    return f"[device={where}, op={op}, tensor={name}, dtype={_DTYPES.get(dtype, '')}]"


def _device_name(device: torch.device) -> str:
    kind = "gpu" if device.type == "cuda" else device.type
    return kind if kind == "cpu" else f"{kind}:{device.index or 0}"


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
        """Close the files. A later `write` opens them again."""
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
        name = "worker_" + _device_name(device).replace(":", ".")
        # Paddle names a file for its device alone, which ranks on a CPU or on two hosts share.
        name += f".rank{self._rank}" if self._rank else ""
        if name not in self._files:
            self._files[name] = self._open_files.enter_context((locate(folder) / name).appending())
        return self._files[name]


class TensorLog(PaddleLog):
    """Logs what a guard scans at levels 2 and 3 and under `strict`, as the scans are read."""

    def __init__(self, config: GuardConfig, folder: str | None, rank: int) -> None:
        super().__init__(config.level, folder, rank)
        # At level 2 a mask or a routine overflow is no more news than it is at level 1.
        self._with_non_finite = config.strict or config.level == 3
        self._waiting: list[tuple[str, list[_Tensor], Scan]] = []

    def note(
        self, kind: str, names: Sequence[str], tensors: Sequence[torch.Tensor], stats: Scan
    ) -> None:
        described = [(name, t.dtype, t.device) for name, t in zip(names, tensors, strict=True)]
        self._waiting.append((kind, described, stats))
        if self._waiting[0][2].ready:
            self.flush()

    def note_op(self, event: OpEvent, module: str | None) -> None:
        op = event.origin.op + "_grad" * (event.origin.phase == "backward")
        for output in event.outputs:
            if output.stats and output.dtype and output.device:
                self.write(op, module or "", output.dtype, output.device, output.stats)

    def scans(self) -> list[Scan]:
        return [scan for _, _, scan in self._waiting]

    def flush(self) -> None:
        read_back(self.scans())
        waiting, self._waiting = self._waiting, []
        for kind, tensors, scan in waiting:
            for index, tensor in enumerate(tensors):
                self.write(kind, *tensor, scan.stats(index))

    def _wanted(self, dtype: torch.dtype, stats: TensorStats) -> bool:
        return super()._wanted(dtype, stats) if stats.finite else self._with_non_finite

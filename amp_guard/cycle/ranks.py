"""What ranks send each other: one small sum a step, and their findings once one has harm."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from amp_guard import measure
from amp_guard.hooks import compat
from amp_guard.vocabulary.errors import RankError

Item = TypeVar("Item")
Tensors = Callable[[], Iterator[torch.Tensor]]

TIMEOUT_VARIABLE = "AMP_GUARD_RANK_TIMEOUT"
_TIMEOUT = 30.0

_meetings: Counter[tuple[int, str]] = Counter()


def own_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Ranks:
    def __init__(self, group: Any, tensors: Tensors) -> None:
        """`tensors` yields the model's, whose device is this rank's."""
        self._group, self._tensors = group, tensors
        self.size = dist.get_world_size(group)

    @classmethod
    def of(cls, group: Any, tensors: Tensors) -> "Ranks | None":
        """None where there is nobody to agree with."""
        return cls(group, tensors) if _is_distributed() and dist.get_world_size(group) > 1 else None

    def meet(self) -> None:
        """Count the guards through the store, which can time out where a collective would hang."""
        store = compat.default_store()
        if store is None:
            return
        members = dist.get_process_group_ranks(self._group or dist.group.WORLD)
        name = f"{members[0]}-{members[-1]}-{len(members)}"
        _meetings[id(dist.group.WORLD), name] += 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        key = f"amp_guard/{restart}/{name}/{_meetings[id(dist.group.WORLD), name]}"
        timeout = float(os.environ.get(TIMEOUT_VARIABLE) or _TIMEOUT)
        deadline, pause = time.monotonic() + timeout, 0.002
        present = store.add(key, 1)
        while present < len(members):
            if time.monotonic() > deadline:
                raise RankError(
                    f"amp_guard: only {present} of {len(members)} ranks reached a guarded update "
                    f"within {timeout:g} s. Put the guard on every rank, or pass sync_ranks=False "
                    f"to guard some only. If ranks are just slow, raise {TIMEOUT_VARIABLE}."
                )
            time.sleep(pause)
            pause = min(pause * 2, 0.25)
            present = store.add(key, 0)

    def sum(self, values: Sequence[float]) -> list[float]:
        """A sum, because MAX and MIN drop a NaN."""
        with self._sending() as device:
            totals = torch.tensor(values, dtype=torch.float32, device=device)
            dist.all_reduce(totals, group=self._group)
            return totals.tolist()

    def gather(self, item: Item) -> list[Item]:
        items: list[Any] = [None] * self.size
        with self._sending():
            dist.all_gather_object(items, item, group=self._group)
        return items

    def share(self, item: Item | None, source: int) -> Item:
        """`source`'s item, on every rank."""
        box: list[Any] = [item]
        with self._sending():
            dist.broadcast_object_list(box, source, group=self._group)
        return box[0]

    @contextlib.contextmanager
    def _sending(self) -> Iterator[torch.device]:
        """NCCL needs each rank on its own device, which a script need not have made current."""
        backend = str(dist.get_backend(self._group))
        accelerator = torch.accelerator.current_accelerator()
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(measure.hidden())
            if "gloo" in backend or "mpi" in backend or accelerator is None:
                yield torch.device("cpu")
                return
            own = (t.device.index for t in self._tensors() if t.device.type == accelerator.type)
            index = next(own, torch.accelerator.current_device_index())
            stack.enter_context(torch.accelerator.device_index(index))
            yield torch.device(accelerator.type, index)

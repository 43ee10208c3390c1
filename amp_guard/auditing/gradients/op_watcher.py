"""Sees a replay's ops: which lie in compiled regions, and which of backward's sums stall."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp_guard.auditing import sampling
from amp_guard.auditing.by_op.draws import dropout_rate
from amp_guard.auditing.by_op.shadows import is_plain
from amp_guard.auditing.by_op.watching import Finish, WatchingMode
from amp_guard.auditing.gradients.custom_nodes import CustomNodes
from amp_guard.auditing.gradients.findings import Finding, GradientKind, reached_by
from amp_guard.diagnose.names import NameIndex
from amp_guard.float32.widening import NARROW, wide_copy
from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site, is_users
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.trace.ops import OpInfo
from amp_guard.trace.origins import Origins
from amp_guard.vocabulary.names import dtype_name

# Their kernels sum in float32, and to run them twice would double the audit's time.
_PRODUCTS = re.compile("mm$|mv$|conv|attention|rnn|lstm")
_LEAST_TERMS, _CALLS_A_SHAPE, _STALLED = 256, 2, 0.1


@dataclass
class Region:
    """One call of compiled code."""

    site: Site
    end: int
    """How many weights had been read by its end."""


class OpWatcher(WatchingMode):
    def __init__(self, names: NameIndex, nodes: CustomNodes) -> None:
        super().__init__()
        self.findings: dict[object, Finding] = {}
        self.regions: list[Region] = []
        self.weights: dict[compat.StorageKey | None, int] = {}
        """In the order in which the forward pass first reads them."""
        self.draws = self.draws_when_compiled = False
        self._names, self._nodes, self._origins = names, nodes, Origins()
        self._caller: object = None
        self._calls: Counter[object] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._nodes.is_measuring:
            return op(*args, **(kwargs or {}))
        self._safely(self._nodes.before_op)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def begin(self, op: Any, info: OpInfo, args: Any, kwargs: Any) -> Finish | None:
        tensors = tensors_in(args)
        if compat.current_node() is None:
            self._origins.note(info.name, writes_view=False)
            self._note_forward(info, args, kwargs, tensors)
            return None
        narrow = [each for each in tensors if each.dtype in NARROW]
        is_sum = narrow and torch.Tag.pointwise not in getattr(op, "tags", ()) and not info.moves
        if not is_sum or info.is_custom or not info.arguments or _PRODUCTS.search(info.name):
            return None
        if max(map(Tensor.numel, narrow)) < _LEAST_TERMS or not all(map(is_plain, tensors)):
            return None
        self._calls[key := (op, *(each.shape for each in narrow))] += 1
        if self._calls[key] > _CALLS_A_SHAPE or _draws(info, args, kwargs):
            return None
        try:
            exact = op(*map_tensors(wide_copy, args), **kwargs)
        except RuntimeError:  # It has no kernel for these dtypes.
            return None
        return lambda result: self._compare(info.name, result, exact)

    def _note_forward(self, info: OpInfo, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        for key in map(compat.storage_key, tensors):
            if self._names.storage(key) is not None:
                self.weights.setdefault(key, len(self.weights))
        site, draws = call_sites.here(), _draws(info, args, kwargs)
        self.draws |= draws
        frames = [
            n for n, (code, _) in enumerate(site.stack) if code.co_name == compat.COMPILED_FRAME
        ]
        caller = None
        if frames:
            self.draws_when_compiled |= draws
            depth = sum(code.co_name == "_call_impl" for code, _ in site.stack[: frames[-1]])
            modules = site.modules[max(depth - 1, 0) :]
            caller = site.stack[frames[-1] :], modules
            if caller != self._caller:
                inside = [e for e in site.stack[: frames[-1]] if is_users(e[0].co_filename)]
                self.regions.append(Region(Site(inside[-1:] + caller[0], modules), 0))
            self.regions[-1].end = len(self.weights)
        self._caller = caller

    def _compare(self, name: str, result: Any, exact: Any) -> None:
        for real, true in zip(tensors_in(result), tensors_in(exact), strict=False):
            if real.dtype not in NARROW or real.shape != true.shape or not is_plain(real):
                continue
            # Against the rounded result, so that a float16 underflow is no stall.
            sketches = sampling.to_host(list(map(sampling.sketch, (real, true.to(real.dtype)))))
            if _STALLED < (error := sampling.relative_error(*sketches) or 0.0) < torch.inf:
                origin, dtype = self._origins.of(name), dtype_name(real.dtype)
                off = sampling.percent(error)
                finding = Finding(
                    GradientKind.STALLED_SUM,
                    f"a sum in backward stalls in {dtype}",
                    [f"{name}, in the derivative of {origin.op}, is {off} off float32's"],
                    [f"give {origin.op} its floating-point inputs in float32, and cast its result"],
                    reached_by(compat.current_node(), self._names),
                    origin.blamed,
                    origin.op,
                )
                self.findings.setdefault(call_sites.user_frame(origin.blamed), finding)


def _draws(info: OpInfo, args: Any, kwargs: Any) -> bool:
    rate = dropout_rate(info, args, kwargs)
    return info.draws if rate is None else rate > 0

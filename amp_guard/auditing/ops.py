"""Watches the ops inside modules, where a value can overflow and never reach an output."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from amp_guard.auditing.by_op.draws import SameDraws
from amp_guard.auditing.formats import MASK
from amp_guard.float32.widening import NARROW, widen
from amp_guard.hooks import compat, tf32
from amp_guard.measure import Scan, scan_stats
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.ops import Role, describe
from amp_guard.vocabulary.names import bare_op

# Autocast narrows these whatever they are given.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addbmm", "convolution"}
# These give a constant that was chosen to be extreme.
_FILLS = {"full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "where"}


@dataclass(slots=True)
class OpResult:
    """What one op put out."""

    name: str
    narrow: bool
    scan: Scan
    node: int | None
    """In backward, the sequence number of the autograd node that ran it."""

    @property
    def product(self) -> bool:
        return self.name in _PRODUCTS

    @property
    def peak(self) -> float:
        """The largest finite value. In forward, a very negative one is taken for a mask, unless
        a product made it."""
        stats = self.scan.stats(0)
        low = stats.min or 0.0
        signed = self.node is not None or (self.product and low > MASK)
        return max(stats.max or 0.0, -low if signed else 0.0, 0.0)

    @property
    def overflowed(self) -> bool:
        return bool(self.scan.stats(0).num_pos_inf)


class OpWatcher(SameDraws):
    """Measures ops, and keeps random draws equal to float32's.

    In the float32 run, the `reference`, it measures all of forward and turns TF32 off. Otherwise it
    measures what is narrow in forward and backward, and the products, so that they can be paired
    with those of float32. With a `roof`, narrow values above it overflow.
    """

    def __init__(self, *, reference: bool, roof: float | None = None) -> None:
        super().__init__()
        self.results: list[OpResult] = []
        self.in_backward = False
        self.is_reference, self._roof = reference, roof

    def take(self) -> list[OpResult]:
        results, self.results = self.results, []
        return results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = describe(op)
        name = bare_op(info.name)
        is_product = name in _PRODUCTS or name == "convolution_backward"
        if self.is_reference and is_product and len({t.dtype for t in tensors_in(args)}) > 1:
            # The loop has cast its batch down, and leaves it to autocast to cast the weights.
            args = widen(args)
        with tf32.disabled() if self.is_reference else nullcontext():
            result = super().__torch_dispatch__(op, types, args, kwargs)
        if info.role is Role.COMPUTES and info.arguments and not (info.is_custom or name in _FILLS):
            self._measure(name, result)
        return result

    def _measure(self, name: str, result: Any) -> None:
        node = None
        if self.in_backward:
            # With grad mode on, a checkpoint is redoing its forward, which no loss scale affects.
            if self.is_reference or torch.is_grad_enabled():
                return
            node = compat.sequence_nr(compat.current_node()) or 0
        for tensor in tensors_in(result):
            narrow = tensor.dtype in NARROW
            if narrow and self._roof is not None:
                tensor.masked_fill_(tensor > self._roof, math.inf)
            paired = node is None and (self.is_reference or name in _PRODUCTS)
            if narrow or (paired and tensor.is_floating_point()):
                self.results.append(OpResult(name, narrow, scan_stats([tensor]), node))

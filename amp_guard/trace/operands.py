"""Turns an op's arguments and results into the operands of an event."""

import inspect
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.compat import StorageKey
from amp_guard.hooks.model_tree import unwrap
from amp_guard.trace.events import Operand
from amp_guard.trace.nested import tensors_in
from amp_guard.trace.ops import OpInfo

_LARGEST_COPY = 2**24


@dataclass(slots=True)
class OpInvocation:
    """One op, or one item's share of a foreach op."""

    info: OpInfo
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None

    def written(self, *, read_too: bool = False) -> list[torch.Tensor]:
        info = self.info
        positions = [p for p in info.written if not (read_too and p in info.unread)]
        return tensors_in([info.argument(p, self.args, self.kwargs) for p in positions])

    def outputs(self) -> list[torch.Tensor]:
        returned = tensors_in(self.result)[: 1 if self.info.has_workspace else None]
        if not self.info.written:
            return returned
        return list({id(tensor): tensor for tensor in (*returned, *self.written())}.values())

    def inputs(self) -> Iterator[tuple[str | None, torch.Tensor | None]]:
        """Yield each tensor that is read, with its argument's name. An absent one is None."""
        info = self.info
        if not info.arguments:
            yield from ((None, tensor) for tensor in tensors_in((self.args, self.kwargs)))
        for position, name in enumerate(info.arguments):
            value = info.argument(position, self.args, self.kwargs)
            if value is None and position in info.optional:
                yield name, None
            elif position not in info.unread and position not in info.workspaces:
                yield from ((name, tensor) for tensor in tensors_in(value))

    def numbers(self) -> Iterator[Any]:
        for value in (*self.args, *self.kwargs.values()):
            yield from value if isinstance(value, list | tuple) else (value,)

    def non_finite_constants(self) -> list[float]:
        # The order of a norm and the bounds of a clamp are never written to the output.
        numbers = [n for n in self.numbers() if isinstance(n, float) and not math.isfinite(n)]
        is_norm = re.search("norm(?!al)|dist|cond", self.info.name)
        return list(filter(math.isnan, numbers)) if is_norm else numbers

    def sent(self) -> list[torch.Tensor]:
        """What a collective takes from this rank. A reduction in place may hold others' values."""
        info, arguments = self.info, dict(zip(self.info.arguments, self.args, strict=False))
        if info.name == "broadcast_" and "root_rank" in arguments:
            is_root = compat.rank_in(arguments["process_group"]) == arguments["root_rank"]
            return tensors_in(self.args[0]) if is_root else []
        if info.name == "send":
            return tensors_in(self.args[0])
        return tensors_in([value for name, value in arguments.items() if name.startswith("input")])

    def received(self) -> list[torch.Tensor]:
        sent = set(map(id, self.sent()))
        return [t for t in tensors_in((self.args, self.result)) if id(t) not in sent]

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return an operand, or its values on the device if the host may not have them yet.

        A copy between the two that does not wait is ordered only on the device's stream. Its
        target on the host is still unwritten, and its source there may be another such target.
        """
        info = self.info
        if "non_blocking" not in info.arguments or not tensor.is_cpu:
            return tensor
        if not info.argument(info.arguments.index("non_blocking"), self.args, self.kwargs):
            return tensor
        source = tensors_in(self.args[1 if "src" in info.arguments else 0])[0]
        target = self.outputs()[0]
        if tensor is target and not (source.is_cpu or source.is_meta):
            values = source.to(target.dtype)
            return values if values.shape == target.shape else values.expand(target.shape)
        if tensor is source and not (target.is_cpu or target.is_meta) and source.is_pinned():
            is_same = (source.dtype, source.shape) == (target.dtype, target.shape)
            return target if is_same else source.to(target.device, non_blocking=True)
        return tensor

    def items(self) -> list["OpInvocation"]:
        if not self.info.per_item:
            return [self]
        count = max(len(value) for value in self.args if isinstance(value, list | tuple))

        def item(value: Any, index: int) -> Any:
            is_column = isinstance(value, list | tuple) and len(value) == count
            return [value[index]] if is_column else value

        return [
            OpInvocation(
                self.info, tuple(item(a, i) for a in self.args), self.kwargs, item(self.result, i)
            )
            for i in range(count)
        ]


def input_operands(call: OpInvocation) -> list[tuple[Operand, torch.Tensor | None]]:
    return [
        (Operand(f"input {n}", name) if t is None else Operand.of(f"input {n}", t, name), t)
        for n, (name, t) in enumerate(call.inputs())
    ]


def output_operands(call: OpInvocation) -> list[tuple[Operand, torch.Tensor]]:
    outputs = call.outputs()
    written = {id(tensor) for tensor in call.written()}
    operands = []
    for number, tensor in enumerate(outputs):
        operand = Operand.of(f"output {number}" if len(outputs) > 1 else "output", tensor)
        if not operand.is_parameter:
            operand.alive = compat.TensorRef(compat.base(tensor))
        operand.partial = id(tensor) in written and not fills_storage(tensor, operand.key)
        operands.append((operand, tensor))
    return operands


def keep_values(values: list[tuple[Operand, torch.Tensor]]) -> None:
    for operand, tensor in values:
        operand.tensor = tensor.clone() if tensor.numel() <= _LARGEST_COPY else tensor.detach()


def fills_storage(tensor: torch.Tensor, key: StorageKey | None) -> bool:
    storage = key and key()
    return not storage or tensor.numel() * tensor.element_size() >= storage.nbytes()


def batch_names(operands: list[Operand]) -> dict[StorageKey | None, str]:
    """Say which argument of the running model each operand is, for those that are one."""
    call = call_sites.outermost_call()
    if call is None:
        return {}
    module, args, kwargs = call
    model = unwrap(module)
    parameters = inspect.signature(model.forward).parameters.values()
    known = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    labels = [f"{n} (`{known[n]}`)" if n < len(known) else str(n) for n in range(len(args))]
    labels += [f"`{name}`" for name in kwargs]
    wanted = {operand.key for operand in operands}
    names = {}
    for label, value in zip(labels, (*args, *kwargs.values()), strict=True):
        parts = value.items() if isinstance(value, dict) else [(None, value)]
        for part, item in parts:
            for key in wanted.intersection(map(compat.storage_key, tensors_in(item))):
                entry = "" if part is None else f"entry {part!r} of "
                names[key] = f"{entry}argument {label} of {type(model).__name__}"
    return names

"""Where an op ran, in a form that is the same in every run of a step."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os.path import basename
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp_guard.hooks import call_sites, compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.model_tree import buffer_table, parameter_table
from amp_guard.measure import hidden
from amp_guard.vocabulary.names import bare_op, dtype_name
from amp_guard.vocabulary.records import Frame


class Place(NamedTuple):
    frame: Frame | None
    """The user's expression. A cast that autocast adds has that of the op which it serves."""
    module: nn.Module | None

    @property
    def line(self) -> str:
        return "" if self.frame is None else f"{basename(self.frame.file)}:{self.frame.line}"

    def of(self, what: str) -> str:
        """Return `what`, with this line in brackets."""
        return f"{what} ({self.line})" if self.frame else what


@dataclass(eq=False)
class Blame:
    """One call of an op, and the dtype at fault. It prints as the subject of a sentence."""

    place: Place
    site: Site
    op: str
    dtype: torch.dtype

    def __str__(self) -> str:
        is_cast = bare_op(self.op) in ("to_copy", "to", "copy")
        return f"{'the cast to' if is_cast else f'{self.op} in'} {dtype_name(self.dtype)}"


class Member(NamedTuple):
    """A module's parameter, buffer or tensor attribute."""

    name: str
    module: nn.Module
    trained: bool


class Places:
    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.names = names
        self._running: list[nn.Module] = []
        self._frames: dict[tuple[Any, int], Frame | None] = {}

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: nn.Module, args: Any) -> None:
            self._running.append(module)

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if self._running and self._running[-1] is module:
                self._running.pop()

        with ExitStack() as hooks:
            hooks.callback(self._running.clear)
            for module in self.names:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(leave, always_call=True))
            yield

    def here(self) -> tuple[Place, Site]:
        site, frame = call_sites.here(), None
        for entry in site.stack:
            if call_sites.is_users(entry[0].co_filename):
                # Not the instruction itself: Python moves a call to another one as it warms up.
                if entry not in self._frames:
                    self._frames[entry] = call_sites.user_frame(Site([entry], []))
                frame = self._frames[entry]
                break
        # The ops of a module with no weights are recorded one by one, each with its site.
        modules = self._running[-1:] or (each() for each in site.modules)
        return Place(frame, next((m for m in modules if m in self.names), None)), site

    def tensors(self) -> Iterator[tuple[Member, Tensor]]:
        """As they are now."""
        for module, prefix in self.names.items():
            tables = parameter_table(module), buffer_table(module), vars(module)
            for key, value in (item for table in tables for item in table.items()):
                if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                    name = f"{prefix}.{key}".removeprefix(".")
                    yield Member(name, module, value.requires_grad), value

    @contextmanager
    def in_float32(self, member: Member) -> Iterator[None]:
        module, key = member.module, member.name.rpartition(".")[2]
        tables = parameter_table(module), buffer_table(module), vars(module)
        table = next(table for table in tables if key in dict(table.items()))
        narrow = table[key]
        with hidden():
            table[key] = narrow.to(torch.float32, copy=True)
        try:
            yield
        finally:
            table[key] = narrow

    def members(self) -> dict[compat.StorageKey | None, Member]:
        found = {compat.storage_key(tensor): member for member, tensor in self.tensors()}
        found.pop(None, None)
        return found

"""What the tracer saw of one op, and what the provenance makes of it."""

from __future__ import annotations

import enum
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site
from amp_guard.hooks.compat import StorageKey
from amp_guard.trace.ops import OpInfo
from amp_guard.vocabulary.records import OpCall
from amp_guard.vocabulary.stats import TensorStats

STANDS_FOR = "_amp_guard_stands_for"


class Origin(NamedTuple):
    """Whom an op is charged to."""

    op: str
    phase: str
    site: Site
    forward: Site | None = None
    """In backward, the op whose derivative is running."""
    derivative: bool = False
    """`op` is that forward op, and what ran is a piece of its built-in derivative."""

    @property
    def blamed(self) -> Site:
        return self.forward if self.derivative and self.forward else self.site


class Rounded(NamedTuple):
    """A constant that is lost in the dtype it was used in."""

    constant: float
    becomes: float
    dtype: torch.dtype
    op: str
    distance: int = 0
    """How many ops ago."""


@dataclass(slots=True)
class Operand:
    name: str
    argument: str | None = None
    key: StorageKey | None = None
    dtype: torch.dtype | None = None
    """None for an optional tensor that was absent."""
    device: torch.device | None = None
    shape: tuple[int, ...] = ()
    layout: torch.layout = torch.strided
    stats: TensorStats | None = None
    """None for an input that was finite before the op overwrote it."""
    tensor: torch.Tensor | None = None
    """Its values, where they could be kept."""
    alive: weakref.ref[torch.Tensor] | None = None
    partial: bool = False
    """Written in place, and not all of its storage."""
    is_parameter: bool = False
    is_packed: bool = False
    """Its bytes are codes, such as 4-bit weights, and no numbers of its dtype."""
    home: StorageKey | None = None
    """`key`, or for a replay's copy of a buffer, the buffer's."""

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, argument: str | None = None) -> Operand:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        key = compat.storage_key(tensor)
        operand = cls(name, argument, key, tensor.dtype, tensor.device, shape, tensor.layout)
        operand.is_parameter = isinstance(compat.base(tensor), torch.nn.Parameter)
        operand.is_packed = compat.is_packed(tensor)
        original = getattr(compat.base(tensor), STANDS_FOR, None)
        operand.home = key if original is None else compat.storage_key(original)
        return operand

    @property
    def bad(self) -> bool:
        return self.stats is not None and not self.stats.finite

    @property
    def has_nan(self) -> bool:
        return self.stats is not None and self.stats.num_nan > 0


@dataclass(slots=True)
class OpEvent:
    info: OpInfo
    origin: Origin
    inputs: list[Operand]
    outputs: list[Operand]
    constants: list[float] = field(default_factory=list)
    """The non-finite numbers among its arguments."""
    call: OpCall | None = None
    rounded: Rounded | None = None
    batch: dict[StorageKey | None, str] = field(default_factory=dict)
    """Which of its inputs were arguments of the running model, in words."""
    is_old: bool = False
    """It is of an earlier step, and its operands' values are gone."""

    def release(self) -> None:
        self.is_old = True
        for operand in (*self.inputs, *self.outputs):
            operand.tensor = None


class BirthKind(enum.Enum):
    MADE = enum.auto()
    DELIBERATE = enum.auto()
    OUTSIDE = enum.auto()
    UNINITIALISED = enum.auto()
    REMOTE = enum.auto()
    """It arrived through a collective."""


@dataclass(slots=True, eq=False)
class Birth:
    kind: BirthKind
    order: int
    event: OpEvent
    source: Operand | None = None
    """The input that brought the value in from outside."""
    mask: Birth | None = None
    """The deliberate infinities that this NaN was made from."""
    storages: tuple[StorageKey | None, ...] = (None,)
    """Those that `source` was copied or picked from, the first of them first, and its own."""
    lifted_by: Origin | None = None
    """The call that made that of Python or NumPy data."""
    is_older: bool = False
    """A replay has read it, and no op of that replay made its storage."""
    may_be_later: bool = False
    """A replay has read it, and the step itself may be what made it non-finite."""

    @property
    def root(self) -> StorageKey | None:
        return self.storages[0]

    @property
    def is_accident(self) -> bool:
        """Whether an op of this rank made the value, or met it in data or state."""
        return self.kind in (BirthKind.MADE, BirthKind.OUTSIDE)


@dataclass(slots=True, eq=False)
class Taint:
    """A storage holds a bad value: where that was born, and the last op it came through."""

    birth: Birth
    origin: Origin
    has_nan: bool
    parent: Taint | None = None
    length: int = 1
    alive: weakref.ref[torch.Tensor] | None = None

    def path(self) -> list[Taint]:
        taints = [self]
        while taints[-1].parent is not None:
            taints.append(taints[-1].parent)
        return taints[::-1]

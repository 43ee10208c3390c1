"""The modules as a tree, ordered by how close their outputs came to the dtype's limit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from amp_guard.evidence.page.axes import Limits, number

MOST_MODULES = 20_000
_DEEPEST = 24
_TIGHT = 8
"""Headroom below this factor is marked."""


@dataclass
class Node:
    label: str
    path: str
    peak: float | None = None
    """None for a container that was never called."""
    worst: float | None = None
    """The largest finite peak in this module and those inside it."""
    broken: bool = False
    """This module's output, or that of one inside it, was not finite."""
    blamed: bool = False
    holds_blame: bool = False
    children: list["Node"] = field(default_factory=list)

    @property
    def own_broken(self) -> bool:
        return self.peak is not None and not math.isfinite(self.peak)


@dataclass(frozen=True)
class ModuleTree:
    root: Node
    limits: Limits
    count: int
    left_out: int

    def share(self, peak: float | None) -> float:
        """Return a bar's length in percent, on a logarithmic scale that ends at the limit."""
        if peak is None or peak <= 0:
            return 0
        if not math.isfinite(peak):
            return 100
        octaves = math.log2(self.limits.largest) + 6
        return round(max(1, min(100, 100 * (math.log2(peak) + 6) / octaves)), 1)

    def kind(self, peak: float | None) -> str:
        if peak is None:
            return "value"
        if math.isnan(peak):
            return "nan"
        if peak > self.limits.largest:
            return "inf"
        return "near" if peak > self.limits.largest / _TIGHT else "value"

    def headroom(self, peak: float | None) -> str:
        """Return how many times larger the output could be."""
        if peak is None or not 0 < peak < math.inf:
            return ""
        factor = self.limits.largest / peak
        if factor < 1:
            return "none"
        return f"{number(float(f'{factor:.2g}'))}\N{MULTIPLICATION SIGN}"


def module_tree(
    peaks: Mapping[str, float], blamed: str | None, limits: Limits
) -> ModuleTree | None:
    """Return the tree, or None if only the model's own output was measured."""
    if not any(peaks):
        return None
    root = Node("(model)", "")
    nodes = {"": root}
    names = list(peaks)[:MOST_MODULES]
    for name in names:
        node = root
        for part in name.split(".", _DEEPEST) if name else ():
            path = part if node is root else f"{node.path}.{part}"
            if path not in nodes or nodes[path] is root:
                node.children.append(child := Node(part, path))
                nodes[path or "."] = child
            node = nodes[path or "."]
        node.peak = peaks[name]
    _settle(root, blamed)
    return ModuleTree(root, limits, len(peaks), len(peaks) - len(names))


def _settle(node: Node, blamed: str | None) -> None:
    for child in node.children:
        _settle(child, blamed)
    # A container that only leads to one module shares its row.
    while node.path and node.peak is None and len(node.children) == 1:
        only = node.children[0]
        node.label, node.path = f"{node.label}.{only.label}", only.path
        node.peak, node.children = only.peak, only.children
    peaks = [node.peak, *(child.worst for child in node.children)]
    node.worst = max((p for p in peaks if p is not None and math.isfinite(p)), default=None)
    node.broken = node.own_broken or any(child.broken for child in node.children)
    node.blamed = node.path == blamed
    node.holds_blame = node.blamed or any(child.holds_blame for child in node.children)
    # What only passed a bad value on goes last.
    node.children.sort(key=lambda c: (not c.holds_blame, c.broken, -(c.worst or 0.0)))

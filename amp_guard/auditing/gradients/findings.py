"""What the audit of gradients reports."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from amp_guard.auditing.runs import leaves_below
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks import compat
from amp_guard.hooks.call_sites import Site

# A longer chain of nodes that Python has held may overflow the C stack when it is freed.
_MOST_NODES = 400


class GradientKind(enum.StrEnum):
    """The values are those of an alert's `Incident.cause`."""

    WRONG_BACKWARD = enum.auto()
    WRONG_RECOMPUTATION = enum.auto()
    OVERWRITTEN_TENSOR = enum.auto()
    WRONG_COMPILED_GRADIENT = enum.auto()
    STALLED_SUM = enum.auto()
    UNTRAINED_WEIGHTS = enum.auto()
    REPLICAS_DIFFER = enum.auto()


class Finding(NamedTuple):
    kind: GradientKind
    title: str
    evidence: Sequence[str]
    advice: Sequence[str]
    harmed: Sequence[str]
    """The parameters that it reaches, the worst first."""
    site: Site | None = None
    op: str | None = None

    def diagnosis(self, names: NameIndex) -> Diagnosis:
        module = None if self.site is None else names.module(self.site)
        if self.site is None and len(owners := {n.rpartition(".")[0] for n in self.harmed}) == 1:
            module = owners.pop()
        return Diagnosis(
            self.kind,
            StepPhase.BACKWARD,
            title=self.title + (f" in {module}" if module else ""),
            op=self.op,
            module=module,
            found_by="scan" if self.site is None else "replay",
            harmed_names=self.harmed,
            explanation=self.evidence,
            advice=self.advice,
        )


def reached_by(node: object, names: NameIndex) -> list[str]:
    """Return the names of the parameters that a node's gradient goes on to, the nearest first."""
    found = (names.storage(compat.storage_key(each)) for each in leaves_below(node, _MOST_NODES))
    return list(dict.fromkeys(filter(None, found)))

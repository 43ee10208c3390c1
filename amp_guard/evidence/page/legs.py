"""The path from birth to harm, with the ops that one line ran in a row taken together."""

import dataclasses
from dataclasses import dataclass

from amp_guard.vocabulary.records import Hop, Incident

_LAST_HOPS = 4
"""How many hops `Incident.spread` keeps after the part of a long path that it leaves out."""
_MOST_OPS = 4


@dataclass
class Leg:
    first: Hop
    ops: list[str]
    left_out: int = 0
    """How many ops that were not recorded came just before."""


def legs(incident: Incident) -> list[Leg]:
    """The birth is the first, and stands alone."""
    missing = max(incident.hops - len(incident.spread), 0)
    gap = max(len(incident.spread) - _LAST_HOPS, 1)
    result: list[Leg] = []
    for index, hop in enumerate(incident.spread):
        left_out = missing if index == gap else 0
        if index > 1 and not left_out and _continues(result[-1], hop):
            result[-1].ops.append(hop.op)
        else:
            result.append(Leg(hop, [hop.op], left_out))
    return result


def _continues(leg: Leg, hop: Hop) -> bool:
    return len(leg.ops) < _MOST_OPS and dataclasses.replace(hop, op=leg.first.op) == leg.first

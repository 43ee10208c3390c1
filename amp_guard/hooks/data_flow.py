"""Whether a Python value can get from one statement to another, by the names that they use."""

import dis
from types import CodeType
from typing import NamedTuple

from amp_guard.hooks.call_sites import Site, is_users

_VARIABLES = ("_FAST", "_NAME", "_GLOBAL", "_DEREF", "_CLOSURE")
_ENDS = ("STORE_", "POP_TOP", "POP_JUMP", "RETURN_", "YIELD_VALUE", "RAISE_")
_IN_PLACE = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "POP_TOP")


class _Statement(NamedTuple):
    offsets: list[int]
    loads: set[str]
    stores: set[str]
    changes: set[str]
    """Objects that it may put a value into, by a method, an index or an attribute."""


def may_reach(source: Site, target: Site) -> bool:
    """Asks the innermost function of the user's that is on both stacks. True if there is none."""
    ours = [each for each in source.stack if is_users(each[0].co_filename)]
    starts = dict(reversed(ours))
    code, end = next((each for each in target.stack if each[0] in starts), (None, 0))
    if code is None:
        return True
    statements = _statements(code)
    first, last = (
        next((each for each in statements if each.offsets[-1] >= offset), statements[-1])
        for offset in (starts[code], end)
    )
    # A function that it calls may keep the value in any object that it is given.
    changed = first.changes | (set() if ours[0][0] is code else first.loads)
    reached, count = first.stores | changed, -1
    while count < (count := len(reached)):
        for each in statements:
            if not each.loads.isdisjoint(reached):
                reached |= each.stores | each.changes
            if not each.stores.isdisjoint(changed):
                # As in `for group in optimizer.param_groups`.
                reached |= each.loads
    return first is last or not last.loads.isdisjoint(reached)


def _statements(code: CodeType) -> list[_Statement]:
    statements, has_ended = [_Statement([], set(), set(), set())], False
    for each in dis.get_instructions(code):
        name, value = each.opname, each.argval
        if has_ended and not name.startswith("STORE_"):
            statements.append(_Statement([], set(), set(), set()))
        current, has_ended = statements[-1], name.startswith(_ENDS)
        current.offsets.append(each.offset)
        if any(kind in name for kind in _VARIABLES):
            # From Python 3.13 one instruction may name two variables.
            names = value if isinstance(value, tuple) else (value,)
            (current.stores if name.startswith("STORE") else current.loads).update(names)
        elif name in _IN_PLACE:
            current.changes.update(current.loads)
    return statements

"""What a rule has seen, and its words. Advice is "tried" only if a run with it had no fault."""

import enum
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import nn

from amp_guard.auditing.by_op.places import Blame, Member, Place
from amp_guard.diagnose.diagnosis import Diagnosis, StepPhase
from amp_guard.vocabulary.names import dtype_name

Names = Mapping[nn.Module, str]


class Kind(enum.StrEnum):
    POSITIONS = "collapsed_positions"
    STALL = "stalled_sum"
    CANCELLATION = "cancellation"
    ONE = "rounds_to_one"
    FLOAT8 = "float8_saturation"
    FLOAT8_UNDERFLOW = "float8_underflow"
    OVERFLOW = "hidden_overflow"


_TITLES = {
    Kind.POSITIONS: "positions fall together in {}",
    Kind.STALL: "a sum stalls in {}",
    Kind.CANCELLATION: "cancellation in {}",
    Kind.ONE: "a constant rounds to 1 in {}",
    Kind.FLOAT8: "a cast to {} saturates",
    Kind.FLOAT8_UNDERFLOW: "a cast to {} flushes values to zero",
    Kind.OVERFLOW: "a hidden {} overflow",
}
_TRIED = "(tried on this step, and the fault is gone)"
_MOST_LINES = 8


@dataclass
class Suspect:
    kind: Kind
    blame: Blame
    """The op that adds the error."""
    shows_at: Place
    """The op whose result is far from float32's."""
    event: str
    evidence: list[str]
    to_widen: dict[Place, None] = field(default_factory=dict)
    """What has to run in float32, in order. Empty where that is not the cure."""
    advice: list[str] = field(default_factory=list)
    """An item that starts with two spaces is code. A rule gives it if there is nothing to widen."""
    member: Member | None = None
    """The state that is at fault."""
    is_state: bool = False
    """It is a sum that was there before the step."""
    needs_proof: bool = False
    """It is a fault only if the gradients suffer."""
    of_squares: bool = False
    """Squares cancel, as in E[x²] - E[x]². Then a wrong loss is harm enough."""
    long_sum: Blame | None = None
    """The sum whose results cancel, as the log-probabilities of two sequences do."""
    growth: float = 1.0
    """How many times larger the relative error of a cancellation's result is than its inputs'."""
    phase: StepPhase = StepPhase.FORWARD

    @property
    def key(self) -> tuple[object, ...]:
        """The same in every layer that runs the line."""
        return self.kind, self.blame.place.frame, self.needs_proof

    def diagnosis(self, names: Names) -> Diagnosis:
        frame, module = self.blame.place
        name = None if module is None else names[module]
        title = _TITLES[self.kind].format(dtype_name(self.blame.dtype))
        return Diagnosis(
            self.kind,
            self.phase,
            title=f"{title} in {name}" if name else title,
            op=self.blame.op,
            module=name,
            frame=frame,
            found_by="replay",
            harmed_names=[self.member.name] if self.member else [],
            event=self.event,
            explanation=self.evidence,
            advice=self.advice,
        )


def places_of(ops: Iterable[Blame]) -> dict[Place, None]:
    return dict.fromkeys(each.place for each in ops)


def advise_keeping(modules: list[nn.Module], variable: str, names: Names) -> list[str]:
    """`variable` is what the user calls the model."""
    kept = json.dumps(_as_globs([names[module] for module in modules], names.values()))
    these = "this module" if len(modules) == 1 else "these modules"
    return [f"run {these} in float32 {_TRIED}:", f"  amp_guard.keep_float32({variable}, {kept})"]


def advise_storing(member: Member, variable: str) -> list[str]:
    path = re.sub(r"\.(\d+)(?=\.)", r"[\1]", f"{variable}.{member.name}")
    when = "after any cast of the model, which takes its buffers along"
    advice = f"keep `{member.name}` in float32 {_TRIED}. Do so {when}:"
    return [advice, f"  {path} = {path}.float()"]


def advise_computing(
    suspect: Suspect, names: Names, tried: bool = False, casts_back: bool = False
) -> list[str]:
    member, result = suspect.member, _TRIED if tried else "(not tried)"
    back = ", and cast the result back where a layer needs it" if casts_back else ""
    how = "with autocast off, .float() on the inputs and no cast down"
    state = f"`{member.name}`" if member else "the sum" if suspect.is_state else ""
    store = f"keep {state} in float32 from where it is made, and " if state else ""
    advice = f"{store}compute this in float32, {how}{back} {result}:"
    return [advice, *_listing(suspect.to_widen, names)]


def _listing(places: Iterable[Place], names: Names) -> list[str]:
    lines: dict[str, str] = {}
    for place in places:
        frame, module = place
        if frame is not None:
            # One of torch's own modules has only the line that called it.
            is_torchs = module is not None and type(module).__module__.startswith("torch.")
            inside = f"  (in {names[module] or 'the model'})" if module and is_torchs else ""
            lines[place.line + inside] = f"  {place.line}  {frame.source or ''}{inside}"
    shown = [re.sub(r"(?<=\S)\s\s+", "  ", line) for line in lines.values()]
    rest = len(shown) - _MOST_LINES
    return [*shown[:_MOST_LINES], f"  and {rest} more"] if rest > 0 else shown


def _as_globs(chosen: list[str], names: Collection[str]) -> list[str]:
    """`layers.*.rotary`, where that names several of `chosen` and no other module."""
    globs: dict[str, None] = {}
    for name in chosen:
        glob = ".".join("*" if part.isdigit() else part for part in name.split("."))
        matches = {each for each in names if fnmatchcase(each, glob)}
        globs[glob if len(matches) > 1 and matches <= set(chosen) else name] = None
    return list(globs)

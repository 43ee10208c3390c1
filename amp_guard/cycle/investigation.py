"""Hands a step's harms to the diagnoser, and settles which rank's diagnosis stands."""

import dataclasses
import math

from amp_guard import measure
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.ranks import Ranks, own_rank
from amp_guard.diagnose.diagnoser import Diagnoser, bare_diagnosis
from amp_guard.diagnose.failure import Diagnosis, Failure, FailureKind
from amp_guard.diagnose.names import NameIndex
from amp_guard.hooks.model_tree import needs_all_ranks
from amp_guard.replay.player import ReplayInput, obstacle
from amp_guard.vocabulary.notices import own_failure, warn_once
from amp_guard.vocabulary.numbers import listed
from amp_guard.vocabulary.records import Incident

_PHASES = ("state", "input", "forward", "backward", "optimizer")


def investigate(
    cycle: Cycle, harms: list[Failure], together: Ranks | None = None
) -> Diagnosis | None:
    """`together`: the model talks to these ranks as it runs, so all of them replay or none."""
    window, tape, run = cycle.window, cycle.tape, cycle.run
    no_replay = obstacle(tape)
    if together is not None:
        no_replay = next(filter(None, together.gather(no_replay)), None)
    elif needs_all_ranks(window.models):
        no_replay = "the model needs every rank, and only this one has stopped"
    catalog = cycle.catalog(fresh=True)
    recording = ReplayInput(tape, list(window.models), window.old_buffers(), together is not None)
    provenance = None if cycle.tracer is None else cycle.tracer.provenance
    diagnoser = Diagnoser(cycle.config, catalog, recording, provenance, no_replay, known=run.seen)
    try:
        diagnoser.losses = [(loss.wanted, loss.value) for loss in window.losses if loss.scan.ready]
        diagnosis = diagnoser.first_diagnosis(harms)
        if diagnosis is not None:
            _add_what_the_scans_know(cycle, catalog, harms, diagnosis)
    except Exception as error:
        own_failure("a harm could not be traced to its op", error)
        diagnosis = bare_diagnosis(harms[0], catalog) if harms else None
    bad_tensors = (bad_tensor for harm in harms for bad_tensor in harm.bad_tensors)
    run.meant.update(
        bad_tensor.key for bad_tensor in bad_tensors if bad_tensor.deliberate and bad_tensor.key
    )
    for excused in diagnoser.passed_over[:1]:
        excuse(cycle, excused.incident.op, excused.incident.module)
    if diagnosis is not None:
        diagnosis.incident.rank = own_rank()
    return diagnosis


def excuse(cycle: Cycle, op: str | None, module: str | None) -> None:
    cycle.run.excused += 1
    where = f" in {module}" if module else ""
    warn_once(
        f"a non-finite value was born in {op}{where}, which the op and module lists skip. "
        "Such values are only counted, as excused_faults in metrics().",
        key=f"excused {cycle.run.birth}",
    )


def agree(diagnosis: Diagnosis | None, ranks: Ranks) -> Diagnosis | None:
    """A NaN reaches every rank. The earliest diagnosis that has an op is where it was born."""
    summary = None if diagnosis is None else (_standing(diagnosis.incident), diagnosis.can_drop)
    summaries = list(filter(None, ranks.gather(summary)))
    if not summaries:
        return None
    source = min(summaries)[0][-1]
    is_mine = diagnosis is not None and source == own_rank()
    bare = dataclasses.replace(diagnosis, tensors={}) if diagnosis and is_mine else None
    agreed = ranks.share(bare, source)
    agreed.can_drop = all(can_drop for _, can_drop in summaries)
    if diagnosis is not None and is_mine:
        agreed.tensors = diagnosis.tensors
    return agreed


def _standing(incident: Incident) -> tuple[int, bool, int, bool, int]:
    unplaced = incident.op is None and incident.file is None
    return (
        incident.step,
        unplaced,
        _PHASES.index(incident.phase),
        incident.harm != "loss",
        incident.rank,
    )


def _add_what_the_scans_know(
    cycle: Cycle, catalog: NameIndex, harms: list[Failure], diagnosis: Diagnosis
) -> None:
    window, incident, names = cycle.window, diagnosis.incident, catalog.modules
    spoilt = [v for harm in harms if harm.kind is FailureKind.STATE for v in harm.bad_tensors]
    spoilt = [bad_tensor for bad_tensor in spoilt if not bad_tensor.deliberate]
    if not window.restorable or any(bad_tensor.before is None for bad_tensor in spoilt):
        diagnosis.can_drop = False
    if incident.harm != "state":
        hit = (v.holder for v in spoilt if v.holder is not None)
        diagnosis.spoilt = [catalog.tensor(t) for t in hit if not measure.is_finite(t)]
    if incident.phase == "optimizer":
        return
    peaks = {names[m]: peak for m, peak in window.probes.peaks.items() if m in names}
    incident.module_peaks = incident.module_peaks or peaks
    if incident.op is not None:
        return
    bad = [name for name, peak in peaks.items() if not math.isfinite(peak)]
    if bad and cycle.config.depth != "step":
        incident.module = bad[0]
        incident.notes.append(f"the first non-finite output was that of {bad[0] or 'the model'}")
    elif bad:
        incident.notes.append(
            f"the output of {listed([n or 'the model' for n in bad])} was not finite"
        )
    elif (module := window.probes.first_bad_gradient) in names:
        name = names[module] or "the model"
        incident.notes.append(f"the first non-finite gradient was that of the output of {name}")

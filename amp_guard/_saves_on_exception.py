"""Keeps Lightning from saving a damaged model over a good checkpoint as an error ends the run."""

from functools import partial
from typing import Any
from weakref import WeakSet

from amp_guard import measure
from amp_guard.core.registry import run_of
from amp_guard.diagnose.diagnosis import Harm, Remedy, Reported
from amp_guard.hooks.model_tree import is_a
from amp_guard.hooks.optimizers import inner_optimizer, parameters_of, state_of
from amp_guard.vocabulary.notices import logger, own_failure
from amp_guard_kernels.rows import NAN, POS_INF

_checked: WeakSet[Any] = WeakSet()
"""The checkpoint callbacks whose `on_exception` is ours."""


def check_saves_on_exception(trainer: Any) -> None:
    """Have the trainer's checkpoint callbacks save on the next error only if the model is sound.

    Lightning calls them after the guard has closed on that error, so each check removes itself.
    """
    for saver in getattr(trainer, "checkpoint_callbacks", ()):
        saves = is_a(saver, "OnExceptionCheckpoint") or getattr(saver, "save_on_exception", False)
        if saves and "on_exception" not in vars(saver):
            saver.on_exception = partial(_save_if_sound, saver)
            _checked.add(saver)


def stop_checking_saves() -> None:
    """Call as a guard ends with no error."""
    while _checked:
        del _checked.pop().on_exception


def _save_if_sound(saver: Any, trainer: Any, module: Any, error: BaseException) -> None:
    _checked.discard(saver)
    del saver.on_exception
    try:
        if _is_damaged(module, list(map(inner_optimizer, trainer.optimizers))):
            said = "amp_guard: %s saves nothing on this error, because the model is damaged"
            return logger.warning(said, type(saver).__name__)
    except Exception as failure:
        own_failure("the weights were not checked before they were saved", failure)
    saver.on_exception(trainer, module, error)


def _is_damaged(module: Any, optimizers: list[Any]) -> bool:
    reports = [latest for each in (module, *optimizers) if (latest := run_of(each).latest)]
    if any(map(_has_left_damage, reports)):
        return True
    # The user's own error may come before the verdict on an update, and it puts no buffer back.
    weights, others = parameters_of(optimizers), list(module.buffers()) if reports else []
    for optimizer in optimizers:
        others += state_of(optimizer, parameters_of([optimizer]))[1]
    rows = measure.scan_stats(weights + others).rows
    # Other infinities may be meant, as in the transitions of a CRF or in an observer's bounds.
    return bool(rows[:, NAN].any() or rows[: len(weights), POS_INF].any())


def _has_left_damage(report: Reported) -> bool:
    found = report.diagnosis
    lasts = found.ruined or found.has_diverged or (found.harm is Harm.STATE and not found.can_drop)
    return lasts and report.remedy is not Remedy.ROLLBACK

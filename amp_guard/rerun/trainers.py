"""Keeps a trainer that runs a dump's step from saving, since it may save to remote storage."""

from typing import Any

from amp_guard.hooks.live_objects import running_trainers
from amp_guard.vocabulary.notices import logger

_TRAINER_SAVES = ("save_checkpoint", "save_model", "save_state", "_save_checkpoint", "push_to_hub")


def stop_trainers_saving() -> None:
    """Stop the trainers on the stack for good, as their models now get a dump's weights."""
    for trainer in running_trainers():
        vars(trainer).update({name: _decline for name in _TRAINER_SAVES if hasattr(trainer, name)})
        # Lightning's callbacks also delete older checkpoints, and move the link to the last.
        for callback in getattr(trainer, "checkpoint_callbacks", ()):
            trainer.callbacks = [each for each in trainer.callbacks if each is not callback]


def _decline(*args: Any, **named: Any) -> None:
    logger.warning("amp_guard: this Trainer has run with from_dump, so it saves nothing")

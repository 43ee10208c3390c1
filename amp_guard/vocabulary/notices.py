"""How the guard speaks about itself: the logger, and warnings that are given once."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable

from amp_guard.vocabulary.credentials import hide_credentials

logger = logging.getLogger("amp_guard")


class GuardWarning(UserWarning):
    """The guard failed at something, or cannot check something. The run is not affected."""


_said: set[str] = set()
outside_causes: list[Callable[[BaseException], bool]] = []
"""Each says whether an error that the guard has met is due to a fault that it reports itself."""


def warn_once(message: str, *, key: str | None = None) -> None:
    """Warn the first time that `key` (by default the message) comes up in this process.

    Nothing is said about an error that is being handled, if it has one of the `outside_causes`.
    """
    key = key or message
    if _has_outside_cause(sys.exception()) or key in _said:
        return
    _said.add(key)
    message = hide_credentials(message)
    try:
        # With no place in the source, under which Python would print a line of ours.
        warnings.warn_explicit(f"amp_guard: {message}", GuardWarning, "amp_guard", 0)
    except GuardWarning:
        # Under `-W error` a notice about the guard must still not end the user's run.
        with contextlib.suppress(Exception):
            logger.warning("amp_guard: %s", message)


def own_failure(what: str, error: Exception) -> None:
    """The guard's own code has failed. That is said once, and the run goes on."""
    if _has_outside_cause(error):
        return
    logger.debug("amp_guard: %s", what, exc_info=error)
    warn_once(f"{what}: {type(error).__name__}: {error}", key=what)


def _has_outside_cause(error: BaseException | None) -> bool:
    return error is not None and any(explains(error) for explains in tuple(outside_causes))


def forget_warnings() -> None:
    _said.clear()

"""Reports a lost CUDA device once, whether the guard or the user's code meets it first."""

import dataclasses

from amp_guard import measure
from amp_guard.core import actions
from amp_guard.core.blocks import Blocks
from amp_guard.core.context import Context
from amp_guard.evidence import announcing
from amp_guard.evidence.message import render_message
from amp_guard.hooks import patches
from amp_guard.measure.device_probe import cuda_error_in, unusable_device
from amp_guard.vocabulary import notices
from amp_guard.vocabulary.records import Incident

_HEADING = "no tensor on the device can be read. This is what the host still knows."


class LostDeviceReporter:
    """Owns the incident of a lost device, for as long as a thread's outermost block lasts.

    Kernels run asynchronously, so their failure often surfaces in the guard's own read-back. The
    incident is made at that moment, because the step and batch may move on before the user's
    code fails too.
    """

    def __init__(self, context: Context) -> None:
        self._context, self._last_blocks = context, Blocks()
        self._incident: Incident | None = None
        self._is_reporting = self._is_on_an_error = False
        notices.outside_causes.append(self.explains)

    def explains(self, error: BaseException) -> bool:
        """Return whether the device is lost, and report that if `error` is the first sign."""
        if self._is_reporting:
            return False
        if self._incident is None and (cause := cuda_error_in(error)) is not None:
            self._is_reporting = True
            try:
                if (device := unusable_device()) is not None:
                    with patches.unobserved(), measure.hidden():
                        self._incident = self._report(device, cause)
            except Exception as failure:
                notices.own_failure("a lost device could not be reported", failure)
            finally:
                self._is_reporting = False
        return self._incident is not None

    def before_exit(self, error: BaseException | None) -> None:
        """Add the note to the error that ends a block, if it comes from the lost device."""
        self._last_blocks[:] = self._context.blocks
        if error is None or cuda_error_in(error) is None or not self.explains(error):
            return
        # Python prints no note of a `SystemExit`.
        if self._incident is not None and not isinstance(error, SystemExit):
            announcing.add_note(error, _HEADING, self._incident)
            self._is_on_an_error = True

    def close(self) -> None:
        """Print the message, if neither an error nor a logging handler has been given it."""
        notices.outside_causes.remove(self.explains)
        incident, logger = self._incident, notices.logger
        if incident is not None and not (self._is_on_an_error or logger.hasHandlers()):
            logger.error("amp_guard: %s", render_message(incident), extra={"incident": incident})

    def _report(self, device: str, cause: BaseException) -> Incident:
        """Report to the blocks that are open, or to those that have only just ended."""
        blocks = self._context.blocks or self._last_blocks
        context = dataclasses.replace(self._context, blocks=blocks)
        return actions.report_lost_device(device, cause, context)

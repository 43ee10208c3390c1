"""Tells the user of an alert, once."""

from amp_guard.core import telling
from amp_guard.core.context import Context
from amp_guard.core.distributed import own_rank
from amp_guard.evidence.message import render_message
from amp_guard.vocabulary.errors import NumericsError
from amp_guard.vocabulary.records import Incident


def report(incident: Incident, context: Context) -> None:
    """`incident` has its headline. A repeat, of the same kind at the same place, is only counted.

    No other rank need be here. Under `alerts="raise"` they all stop at their next update, since
    one that raised alone would leave the others waiting in a collective.
    """
    run, mode = context.run, context.config.alerts
    place = incident.cause, incident.file, incident.line, incident.op
    if mode == "off" or not run.add_alert(
        place if incident.file else (*place, incident.module), incident
    ):
        return
    incident.harm, incident.rank = "alert", own_rank()
    if (positions := context.blocks.positions) and (told := positions.of(incident)):
        incident.stage, incident.epoch, incident.batch_index = told[1:]
    if mode == "raise" and not context.has_peers():
        stop(incident, context)
    context.blocks.add_alert(incident)
    telling.log_going_on(incident)
    telling.call_listeners(incident, context.blocks)
    if mode == "raise":
        run.hold_alert(incident)


def stop(incident: Incident, context: Context) -> None:
    """Raise an alert, which may be another rank's."""
    held = context.run.take_held_alert()
    telling.log_stop(incident)
    if held is None or held.rank != incident.rank:
        context.blocks.add_alert(incident)
        telling.call_listeners(incident, context.blocks)
    raise NumericsError(render_message(incident), incident)

"""Puts an incident's message where a trainer's logger keeps text."""

import contextlib
import os
import textwrap
from collections.abc import Iterator
from typing import Any

import fsspec

from amp_guard.evidence.message import render_message
from amp_guard.vocabulary.notices import own_failure
from amp_guard.vocabulary.records import Incident

TAG = "amp_guard/message"
TEXT_FILE = "amp_guard.log"


@contextlib.contextmanager
def sending(logger: object) -> Iterator[None]:
    """A logger that refuses what we send ends nothing, and the others still get it."""
    try:
        yield
    except Exception as error:
        own_failure(f"{type(logger).__name__} did not take the guard's log", error)


def to_tensorboard(writer: Any, incident: Incident) -> None:
    # TensorBoard reads Markdown, in which indented lines are shown as they are.
    writer.add_text(TAG, textwrap.indent(render_message(incident), "    "), incident.step)
    writer.flush()


def wandb_table(incident: Incident) -> dict[str, Any]:
    """The arguments of a `wandb.Table`."""
    return {"columns": ["step", "message"], "data": [[incident.step, render_message(incident)]]}


def to_text_file(folder: str, incident: Incident) -> None:
    with fsspec.open(os.path.join(folder, TEXT_FILE), "at", encoding="utf-8") as file:
        file.write(f"{render_message(incident)}\n\n")


def is_news(incident: Incident) -> bool:
    """A fault that repeats has its message sent once, and again if it stops the run."""
    return incident.count == 1 or incident.dump is not None

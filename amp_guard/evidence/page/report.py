"""A dump as one page, which opens on the answer and has the evidence below it."""

import contextlib
import dataclasses
import html
import itertools
import json
import re
import textwrap
from collections.abc import Sequence

from amp_guard.evidence import places
from amp_guard.evidence.dump import Dump, load_dump
from amp_guard.evidence.incidents import without_rows
from amp_guard.evidence.message import render_message
from amp_guard.evidence.page import histogram, render_template, timeline
from amp_guard.evidence.page.axes import tightest_limits
from amp_guard.evidence.page.legs import legs
from amp_guard.evidence.page.module_tree import module_tree
from amp_guard.evidence.page.tensor_cards import cards, other_tensors
from amp_guard.vocabulary.credentials import hide_credentials
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.options import GuardConfig
from amp_guard.vocabulary.records import Frame, Incident

_HARMS = {
    "loss": "The loss was not finite",
    "gradient": "A gradient was not finite",
    "state": "A parameter, buffer or optimizer state stopped being finite",
    "scale": "The gradients overflowed even at the lowest loss scale",
    "output": "An output was not finite",
    "strict": "Under strict, any value that is not finite is an incident",
    "spike": "Every value is finite, but the run is being harmed",
    "error": "An exception ended the step",
    "watchpoint": "A watchpoint fired",
}
_ERROR_TEXT = re.compile(r"\b(\w*(?:Error|Exception)): .*", re.DOTALL)
"""An exception's own words may quote a row."""
_PROSE = re.compile(r"[a-z]+[,:]? ")


def render_report(dump: Dump, *, private: bool = False) -> str:
    """Return the page. Only a `private` one has the command line, and text of options and rows."""
    incident = dump.incident if private else _for_sharing(dump.incident)
    limits = tightest_limits(incident)
    defaults = GuardConfig().to_dict()
    return render_template(
        "report.html.j2",
        dump=dump,
        incident=incident,
        private=private,
        harm=_HARMS.get(incident.harm, incident.harm),
        brief=incident.frame and _unindented(incident.frame),
        advice=_paragraphs(incident.advice),
        places=places,
        legs=legs(incident),
        op_cards=cards(dump, incident.inputs) + cards(dump, incident.outputs),
        harmed_cards=cards(dump, incident.harmed),
        batch_cards=cards(dump, other_tensors(dump)),
        timelines=timeline.timelines(incident, limits),
        tree=module_tree(incident.module_peaks, incident.module, limits),
        stacks=places.stacks_of(incident),
        options=[
            (key, _option(key, value, private), key in defaults and value != defaults[key])
            for key, value in dump.options.items()
        ],
        file_name=_file_name,
        short_path=_short_path,
        sentence=_sentence,
        histogram_box=histogram,
        timeline_box=timeline,
    )


def render_cell(incident: Incident) -> str:
    """Return a notebook's cell: the message, and the page in a frame that keeps its styles in."""
    cell = f"<pre>{html.escape(render_message(incident))}</pre>"
    if incident.dump is not None:
        # The incident may have come from another machine, or have outlived its dump.
        with contextlib.suppress(DumpError):
            page = html.escape(render_report(load_dump(incident.dump), private=True))
            style = "width: 100%; height: 40em; border: 0"
            cell += f'<iframe sandbox title="report" style="{style}" srcdoc="{page}"></iframe>'
    return cell


def _for_sharing(incident: Incident) -> Incident:
    def without_errors(lines: list[str]) -> list[str]:
        return [_ERROR_TEXT.sub(r"\1", line) for line in lines]

    return dataclasses.replace(
        without_rows(incident),
        command=incident.command and "amp-guard run --set from_dump=DUMP SCRIPT ARGUMENTS",
        notes=without_errors(incident.notes),
        explanation=without_errors(incident.explanation),
    )


def _option(key: str, value: object, private: bool) -> str:
    is_choice = key in ("depth", "alerts")
    if private or is_choice or not value or isinstance(value, int | float):
        return hide_credentials(json.dumps(value))
    return "(set)"


def _paragraphs(advice: Sequence[str]) -> list[tuple[bool, str]]:
    """Return whether each is code, and its text. Neighbouring lines of code are one block."""
    blocks = []
    for is_code, group in itertools.groupby(advice, key=lambda item: item.startswith("  ")):
        items = list(group)
        texts = [textwrap.dedent("\n".join(items))] if is_code else items
        blocks += [(is_code, text) for text in texts]
    return blocks


def _unindented(frame: Frame) -> Frame:
    source = frame.source or ""
    indent = len(source) - len(source.lstrip())
    start, end = (None if at is None else max(0, at - indent) for at in (frame.start, frame.end))
    return dataclasses.replace(frame, source=source[indent:], start=start, end=end)


def _file_name(path: str) -> str:
    """Return the last part of a path, which may come from another operating system."""
    return re.split(r"[/\\]", path)[-1]


def _short_path(path: str) -> str:
    """Return a library's file from its package down, leaving out where that is installed."""
    return re.split(r"(?:site|dist)-packages[/\\]", path)[-1]


def _sentence(text: str) -> str:
    """Capitalise a phrase of the message, unless it opens with a name from the code."""
    return text[:1].upper() + text[1:] if _PROSE.match(text) else text

"""A committed dump of format 1 must open whole in every later release. Never regenerate it."""

import json
from pathlib import Path

import torch

from amp_guard import load_dump
from amp_guard.evidence.dump_json import encode
from amp_guard.evidence.dump_replay import replay
from amp_guard.evidence.page.report import render_report

SAMPLE = Path(__file__).parents[1] / "samples" / "dump-format-1"


def within(old, new):
    """`new` without the keys that later releases have added."""
    if isinstance(old, dict):
        return {key: within(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [within(*pair) for pair in zip(old, new, strict=True)]
    return new


def test_every_key_of_the_incident_is_still_read():
    dump = load_dump(SAMPLE)
    written = json.loads((SAMPLE / "incident.json").read_text()) | {"dump": str(SAMPLE)}
    assert written.pop("versions") | {"device": written.pop("device")} == dump.environment
    assert list(written.pop("saved_tensors")) == list(dump.tensors)
    header = {"format": dump.format, "writer": dump.writer, "options": dump.options}
    read = encode(dump.incident) | encode(header) | {"omitted_tensors": dump.omitted}
    assert within(written, read) == written


def test_its_tensors_and_texts_come_back():
    dump = load_dump(SAMPLE)
    divisor, output = dump.tensors["input 1"], dump.tensors["output"]
    assert (divisor.dtype, divisor[4], output[4]) == (torch.bfloat16, 0, torch.inf)
    assert dump.message.startswith("division by zero in distance at step 3 (backward, rank 0)")
    assert "return squared.sqrt()" in dump.stack


def test_it_replays_and_renders_without_its_source_files():
    dump = load_dump(SAMPLE)
    assert [trial.stats.num_inf for trial in replay(dump).trials] == [1, 1, 1]
    assert "<mark>squared.sqrt()</mark>" in render_report(dump)

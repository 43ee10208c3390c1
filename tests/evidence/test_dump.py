"""A dump is whole or absent, comes back as it went in, and is refused clearly when damaged."""

import dataclasses
import errno
import json
import math
import os
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from amp_guard import GuardConfig, Incident
from amp_guard.evidence import dump_format, dump_writer
from amp_guard.evidence.dump import load_dump
from amp_guard.evidence.dump_listing import list_dumps
from amp_guard.evidence.dump_writer import write_dump
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.records import Frame, OpCall, StepRecord, TensorInfo

FILES = ["incident.json", "message.txt", "stack.txt", "tensors.safetensors"]


def make_incident(**fields):
    frame = Frame("/src/mod\u00e8le.py", 8, "forward", "    y = x.exp()", 8, 15)
    return Incident(
        **{"step": 7, "phase": "backward", "cause": "overflow", "op": "exp", **fields},
        frame=frame,
        call=OpCall("aten.clamp.default", [{"tensor": "input 0"}, -math.inf, "inf"]),
        inputs=[TensorInfo("input 0", "float16", "cpu", (2,))],
        true_peak=math.inf,
        stack=[Frame("train.py", 3, "<module>", "loss.backward()")],
        forward_stack=[frame],
        harm_stack=[Frame("<string>", 4, "<module>")],
        history=[StepRecord(6, 0.5), StepRecord(7, math.nan, grad_norm=-math.inf, skipped=True)],
        module_peaks={"": math.nan, "nan": 1.5},
    )


def write(folder, incident=None, render=lambda incident: f"see {incident.dump}", **options):
    incident = incident or make_incident()
    tensors = {"input 0": torch.tensor([1.0, 12.0], dtype=torch.float16)}
    write_dump(incident, tensors, folder=folder, options=GuardConfig(**options), render=render)
    return incident


def test_everything_comes_back_from_a_relative_folder_that_did_not_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    incident = write("logs/dumps", level="warn", max_dump_mb=math.inf)
    assert incident.dump == str(tmp_path / "logs/dumps/step-7-rank-0")
    assert sorted(os.listdir(incident.dump)) == FILES

    dump = load_dump(incident.dump)
    assert repr(dump.incident) == repr(incident)  # NaN is not equal to itself
    assert dump.message == f"see {incident.dump}"
    assert dump.tensors["input 0"].tolist() == [1, 12]
    assert GuardConfig(**dump.options) == GuardConfig(level=1, max_dump_mb=math.inf)
    assert (dump.format, dump.environment["torch"]) == (1, torch.__version__)
    places = [dump.stack.index(word) for word in ("loss.backward()", "x.exp()", "<string>")]
    assert places == sorted(places)


def test_other_tools_can_read_the_files(tmp_path):
    folder = load_dump(write(tmp_path).dump).path
    data = json.loads((folder / "incident.json").read_text(), parse_constant=pytest.fail)
    assert (data["format"], data["step"], data["op"], data["true_peak"]) == (1, 7, "exp", "inf")
    assert list(load_file(folder / "tensors.safetensors")) == ["input 0"]
    assert len({(folder / name).stat().st_mode for name in FILES}) == 1


def test_no_key_of_the_header_hides_a_field_of_the_incident():
    header, incident = (
        {field.name for field in dataclasses.fields(record)}
        for record in (dump_format.Header, Incident)
    )
    assert not header & incident


def test_a_moved_dump_knows_where_it_is_now(tmp_path):
    os.rename(write(tmp_path).dump, moved := tmp_path / "moved")
    assert load_dump(moved / "incident.json").incident.dump == str(moved)


def test_a_job_that_loses_the_race_for_a_name_takes_the_next(tmp_path):
    rivals = []

    def render(incident):
        if not rivals:
            rivals.append(write(tmp_path, make_incident(op="log")))
        return incident.dump

    incident = write(tmp_path, render=render)
    assert sorted(os.listdir(tmp_path)) == ["step-7-rank-0", "step-7-rank-0-2"]
    assert load_dump(rivals[0].dump).incident.op == "log"
    assert load_dump(incident.dump).message == str(tmp_path / "step-7-rank-0-2")


def test_ranks_are_listed_together_and_two_jobs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "0110":
        monkeypatch.setenv("RANK", rank)
        write(tmp_path, make_incident(rank=1))
    first, second = list_dumps(tmp_path).failures
    assert [path.name for path in first.dumps.values()] == ["step-7-rank-0", "step-7-rank-1"]
    assert (list(second.dumps), second.best.name) == ([0, 1], "step-7-rank-1-2")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("whole_files", range(4))
def test_a_failure_at_any_file_leaves_nothing(tmp_path, monkeypatch, error, whole_files):
    calls = iter(range(4))

    def fsync(descriptor):
        if next(calls) == whole_files:
            raise error

    monkeypatch.setattr(dump_writer.os, "fsync", fsync)
    incident = make_incident()
    with pytest.raises(type(error)):
        write(tmp_path, incident)
    assert (incident.dump, os.listdir(tmp_path)) == (None, [])


def test_a_folder_that_cannot_be_made_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        write(tmp_path / "file" / "dumps")


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_half_way_leaves_nothing_that_looks_whole(tmp_path):
    if (child := os.fork()) == 0:
        try:
            write_dump(
                make_incident(),
                {"x": torch.ones(9)},
                folder=tmp_path,
                options=GuardConfig(),
                render=lambda _: os.kill(os.getpid(), signal.SIGKILL),
            )
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    assert left.name.startswith(".") and not (left / "incident.json").exists()
    with pytest.raises(DumpError, match="did not finish writing"):
        load_dump(left)
    with pytest.raises(DumpError, match="holds no dumps"):
        list_dumps(tmp_path)


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


def fifo(path):
    path.unlink()
    os.mkfifo(path)


DAMAGE = [
    ("incident.json", cut, "cut short, or not JSON"),
    ("incident.json", lambda path: path.write_bytes(b"\x80\x04\x95"), "not UTF-8"),
    ("incident.json", lambda path: path.write_text("[" * 100_000), "not JSON"),
    ("incident.json", lambda path: path.write_text("[1]"), "not written by amp_guard"),
    ("incident.json", lambda path: path.write_text('{"format": 1}'), "step is missing"),
    ("incident.json", edit(format=2), "format 2 is newer"),
    ("incident.json", edit(step="7"), "step should be of type int"),
    ("incident.json", edit(true_peak=10**400), "true_peak should be of type float"),
    ("incident.json", edit(history=[{"step": 1, "loss": []}]), r"history\[0\].loss should be"),
    ("incident.json", lambda path: os.truncate(path, 2**27), "the limit is 64 MiB"),
    ("incident.json", fifo, "not a regular file"),
    ("message.txt", os.unlink, "cannot be read"),
    ("tensors.safetensors", cut, "cut short, or not safetensors"),
    ("tensors.safetensors", lambda path: torch.save({}, path), "not safetensors"),
    ("tensors.safetensors", lambda path: os.truncate(path, 2**35), "the limit is 16,384 MiB"),
    ("tensors.safetensors", lambda path: save_file({}, path), "no 'input 0'"),
    ("tensors.safetensors", lambda p: save_file({"input 0": torch.ones(5)}, p), r"float32\[5\]"),
]


@pytest.mark.parametrize(("name", "damage", "cause"), DAMAGE, ids=[row[2] for row in DAMAGE])
def test_a_damaged_dump_gets_one_line_with_the_file_and_the_cause(tmp_path, name, damage, cause):
    write(tmp_path)
    damage(path := tmp_path / "step-7-rank-0" / name)
    with pytest.raises(DumpError, match=cause) as caught:
        load_dump(path.parent)
    assert str(caught.value).startswith(f"{path}: ") and "\n" not in str(caught.value)


def test_sparse_indices_are_checked_on_loading(tmp_path):
    incident, tensors = make_incident(), {"x": torch.eye(2).to_sparse()}
    write_dump(incident, tensors, folder=tmp_path, options=GuardConfig(), render=repr)
    outside = {"x": torch.ones(1), "x::indices": torch.tensor([[0], [10**9]])}
    save_file(outside, f"{incident.dump}/tensors.safetensors")
    with pytest.raises(DumpError, match="'x' is not as"):
        load_dump(incident.dump)


def test_keys_from_a_later_release_are_ignored(tmp_path):
    write(tmp_path)
    edit(added_later=[1])(tmp_path / "step-7-rank-0/incident.json")
    assert load_dump(tmp_path / "step-7-rank-0").incident.step == 7


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError(os.strerror(errno.ENOMEM))], ids=repr
)
def test_tensors_that_do_not_fit_in_memory_get_one_line(tmp_path, monkeypatch, error):
    def load(path):
        raise error

    monkeypatch.setattr("amp_guard.evidence.dump_files.load_file", load)
    with pytest.raises(DumpError, match=r"tensors\.safetensors: too large for the memory"):
        load_dump(write(tmp_path).dump)

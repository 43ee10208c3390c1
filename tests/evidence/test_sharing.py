"""What a message, a dump and a page give away, and where a dump is written."""

import os
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from torch.utils.data import DataLoader

import amp_guard
from amp_guard.evidence.page.report import render_report
from amp_guard.vocabulary.credentials import hide_credentials, hide_in_arguments
from amp_guard.vocabulary.notices import own_failure

pytestmark = pytest.mark.usefixtures("sandbox")
SECRET, PRIVATE = "9f2c4e1ab7d3", "Patient 17 tested positive."


def fail(note=PRIVATE, **options):
    rows = [{"x": torch.ones(4) * (torch.nan if n == 5 else 1), "note": note} for n in range(8)]
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(amp_guard.NumericsError) as info, amp_guard.check(**options):
        for batch in DataLoader(rows, batch_size=4):
            model(batch["x"]).sum().backward()  # login(token="9f2c4e1ab7d3")
            optimizer.step()
    return info.value


def stored(error):
    fs, path = fsspec.core.url_to_fs(error.incident.dump)
    return b"".join(map(fs.cat_file, fs.find(path))).decode(errors="replace")


@pytest.mark.parametrize(
    "words",
    [
        "--hf-token={}",
        "--wandb_key {}",
        "--hubToken {}",
        "--AWS_SECRET_ACCESS_KEY={}",
        "--env=HF_TOKEN={}",
        "+logger.api.key={}",
        "--dbpass={}",
        "--storage=postgresql://optuna:{}@localhost/study",
        "--storage postgresql://optuna:p@ss/{}@localhost/study",
        "--data=https://localhost/a.tar?X-Amz-Signature={}&v=2",
        '--config={{"hub":{{"token":"{}"}}}}',
        "--header=Authorization:{}",
    ],
)
def test_a_credential_is_hidden_in_any_spelling(words):
    shown = " ".join(hide_in_arguments(["train.py", *words.format(SECRET).split(), "--lr=0.1"]))
    assert SECRET not in shown and "..." in shown and shown.endswith("--lr=0.1")


def test_ordinary_arguments_and_source_stay():
    words = "--max_tokens=4096 --tokenizer gpt2 --sort_key=length --use_token --data s3://b/k:1"
    assert hide_in_arguments(words.split()) == words.split()
    line = 'token = tokens[key]; label_key = "target"'
    assert hide_credentials(line) == line


class Bucket(MemoryFileSystem):
    """It takes a password, and lets no folder be made."""

    protocol, cachable = "locked", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("locked://").rpartition("@")[2])

    def mkdir(self, path, *args, **kwargs):
        raise PermissionError("Access Denied")

    makedirs = mkdir

    def put_file(self, local, remote, **kwargs):
        self.pipe_file(remote, Path(local).read_bytes())


def test_no_credential_is_in_the_message_or_the_dump(monkeypatch):
    fsspec.register_implementation("locked", Bucket, clobber=True)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--wandb_key={SECRET}"])
    error = fail(dump_dir=f"locked://me:{SECRET}@store/dumps")
    dump = amp_guard.load_dump(error.incident.dump)
    assert SECRET not in str(error) + stored(error) + render_report(dump, private=True)


def test_no_credential_is_in_the_warning_about_a_log_that_cannot_be_written():
    folder = f"unknown://me:{SECRET}@store/logs"
    with pytest.warns(amp_guard.GuardWarning, match="cannot write the log") as caught:
        amp_guard.check_numerics(torch.ones(1), level=3, output_dir=folder)
    assert SECRET not in str(caught[0].message)


def test_no_credential_is_in_any_notice(own_failures):
    with pytest.warns(amp_guard.GuardWarning, match="a check failed: OSError") as caught:
        own_failure("a check failed", OSError(f"cannot reach s3://me:{SECRET}@store/runs"))
    assert SECRET not in str(caught[0].message)
    own_failures.clear()


def test_the_page_has_nothing_of_the_command_line_options_or_rows_unless_asked(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--project=apollo"])
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    options = {"dump_dir": "artemis"}
    dump = amp_guard.load_dump(fail(**options).incident.dump)
    for text in ("apollo", "artemis", PRIVATE):
        assert text not in render_report(dump) and text in render_report(dump, private=True)


def test_max_dump_mb_bounds_text_too():
    error = fail(max_dump_mb=0)
    assert PRIVATE in str(error) and PRIVATE not in stored(error)
    assert amp_guard.load_dump(error.incident.dump).incident.samples[0].index == 5
    error = fail(note=b"x" * 2**20, max_dump_mb=1)
    assert len(stored(error)) < 2**20 and "did not fit" in error.incident.why_no_command


def test_a_refused_chmod_loses_no_dump(monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(shutil, "copymode", refuse)
    assert amp_guard.load_dump(fail().incident.dump).batches

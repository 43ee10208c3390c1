"""Dumps and tensor logs on fsspec file systems, written by real runs and read by the commands."""

import contextlib
import io
import os
import tempfile
import zipfile
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.spec import AbstractBufferedFile

import amp_guard
from amp_guard.evidence.dump_listing import list_dumps
from amp_guard.vocabulary.errors import DumpError
from tests.cli.conftest import cli  # noqa: F401
from tests.evidence.test_dump import FILES, make_incident, write


class Denied(Exception):
    """Not an OSError, as a cloud library's own exceptions are not."""


class Upload(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if not final:
            return False
        self.fs.before_put(self.path)
        self.fs.objects[self.path] = self.buffer.getvalue()


class Bucket(fsspec.AbstractFileSystem):
    """An object store: no folders, no rename and no append. An object appears when it is closed."""

    protocol = "bucket"

    def ls(self, path, detail=True, **options):
        found = {}
        for key, data in self.objects.items():
            if key == path or not path or key.startswith(path + "/"):
                name = "/".join(key.split("/")[: path.count("/") + 2 if path else 1])
                kind = "file" if name == key else "directory"
                found[name] = {"name": name, "type": kind, "size": len(data)}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values() if detail else found)

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        return io.BytesIO(self.objects[path]) if mode == "rb" else Upload(self, path, mode)

    def _rm(self, path):
        del self.objects[path]


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    """Also checks that nothing is left in the working folder or the temporary one."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    fs = fsspec.filesystem("bucket")
    fs.objects, fs.before_put = {}, lambda path: None
    yield fs
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm("/stored", recursive=True)
    assert not [*tmp_path.rglob("*:*"), *scratch.glob("*amp_guard*"), *scratch.glob("*.partial")]


def fail(folder, level=1):
    with amp_guard.check(level=level, dump_dir=folder) as guard:
        torch.nn.Linear(2, 1)(torch.zeros(1, 2).log()).sum().backward()
    return guard.incidents[0]


@pytest.mark.parametrize("folder", ["memory://stored/a[1]", "bucket://b/lr=*/", "file://{}/dumps"])
def test_every_command_reads_a_dump_from_where_it_went(cli, tmp_path, folder):  # noqa: F811
    folder = folder.format(tmp_path)
    first, second = fail(folder), fail(folder)
    expected = f"{folder.removeprefix('file://').rstrip('/')}/step-0-rank-0"
    assert (first.dump, second.dump) == (expected, f"{expected}-2")
    fs, path = fsspec.core.url_to_fs(first.dump)
    files = [os.path.basename(name) for name in fs.ls(path, detail=False)]
    assert set(FILES) <= set(files) and not any(name.startswith(".") for name in files)

    dump = amp_guard.load_dump(f"{first.dump}/incident.json")
    assert (str(dump.path), dump.incident.dump) == (expected, expected)
    assert dump.tensors["output"].isinf().all()
    assert [failure["dumps"] for failure in cli("show", folder, "--json").json["failures"]] == [
        {"0": first.dump},
        {"0": second.dump},
    ]
    assert first.headline in cli("show", first.dump).out
    assert cli("replay", first.dump, "--json").json["op"].startswith("aten.log")
    assert cli("report", first.dump).code == 0 and Path("report.html").exists()
    cli("replay", folder).assert_refused("2 failures", second.dump)
    cli("show", f"{expected}-3").assert_refused("no such file")


def test_a_url_that_went_through_pathlib_is_still_a_url(tmp_path):
    assert fail(Path("bucket://b/dumps")).dump == "bucket://b/dumps/step-0-rank-0"
    assert fail(Path(tmp_path.as_uri())).dump == str(tmp_path / "step-0-rank-0")
    assert fail("a::b").dump == str(tmp_path / "a::b/step-0-rank-0")
    os.rename("a::b", "plain")


def test_an_unknown_file_system_is_refused_before_the_run(cli):  # noqa: F811
    with pytest.raises(ValueError, match=r"dump_dir='nowhere://b' cannot be used: .*not known"):
        amp_guard.check(dump_dir="nowhere://b")
    cli("show", "nowhere://b").assert_refused("nowhere://b", "not known")


@pytest.mark.parametrize("name", [".partial", *FILES])
def test_a_failed_upload_leaves_nothing_and_was_never_a_dump(bucket, name):
    def refuse(path):
        with pytest.raises(DumpError, match=r"did not finish writing|no such file"):
            amp_guard.load_dump("bucket://b/step-7-rank-0")
        if path.endswith(name):
            raise Denied

    bucket.before_put = refuse
    incident = make_incident()
    with pytest.raises(Denied):
        write("bucket://b", incident)
    assert (incident.dump, bucket.objects) == (None, {})


@pytest.mark.parametrize("name", [".partial", "incident.json"])
def test_two_jobs_that_upload_at_once_keep_apart(bucket, name):
    def let_the_rival_in(path):
        if path.endswith(name):
            bucket.before_put = lambda path: None
            write("bucket://b", make_incident(op="log"))

    bucket.before_put = let_the_rival_in
    write("bucket://b")
    dumps = [amp_guard.load_dump(failure.best) for failure in list_dumps("bucket://b").failures]
    assert sorted(dump.incident.op for dump in dumps) == ["exp", "log"]
    assert all(dump.message == f"see {dump.path}" for dump in dumps)
    assert not any(key.endswith(".partial") for key in bucket.objects)


def test_a_store_that_refuses_to_be_read_gets_one_line(cli, bucket, monkeypatch):  # noqa: F811
    def refuse(*args, **options):
        raise Denied("no credentials")

    dump = write("bucket://b").dump
    for method in ("_open", "ls"):
        monkeypatch.setattr(bucket, method, refuse)
        cli("show", dump).assert_refused(dump, "no credentials")


def test_a_dump_is_read_from_inside_a_zip_file(tmp_path):
    with zipfile.ZipFile("dumps.zip", "w") as archive:
        for file in Path(write("dumps").dump).iterdir():
            archive.write(file, file.relative_to(tmp_path))
    (failure,) = list_dumps(f"zip://dumps::{tmp_path}/dumps.zip").failures
    assert amp_guard.load_dump(str(failure.best)).tensors["input 0"].tolist() == [1, 12]


def log_a_step(folder):
    with amp_guard.check(level=3, dump_dir=folder):
        layer = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(layer.weight), torch.nn.init.ones_(layer.bias)
        layer(torch.ones(1, 2)).sum().backward()


@pytest.mark.parametrize("folder", ["memory://stored/logs", "bucket://b/logs"])
def test_a_remote_tensor_log_grows_as_a_local_one_does(cli, folder):  # noqa: F811
    for each in (folder, folder, "local", "local"):
        log_a_step(each)
    with fsspec.open(f"{folder}/worker_cpu", "r") as file:
        assert file.read() == Path("local/worker_cpu").read_text() != ""
    assert "the runs agree" in cli("compare", folder, "local").out


def test_a_log_that_cannot_be_sent_does_not_end_the_run(bucket):
    def refuse(path):
        if path in bucket.objects:
            raise Denied("expired")

    bucket.before_put = refuse
    with pytest.warns(amp_guard.GuardWarning, match=r"cannot write the log in bucket://b.*expired"):
        log_a_step("bucket://b")

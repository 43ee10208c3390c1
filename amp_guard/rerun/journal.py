"""A record on disk of what some paths held, from which they can be put back after a kill too.

It imports nothing of the package, because a second process runs this file to wait for such a kill.
Format 1: `journal/KEY.json` has a path and its kind, and `journal/KEY/` the file that was there.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

_FORMAT = 1
_ENTRIES, _WRITTEN, _MEMBERS = "journal", "written", "processes"


class Restored(NamedTuple):
    """What putting a journal back has done."""

    put_back: list[str]
    written: Path | None
    """The folder with what the script wrote, if it wrote anything."""

    def __str__(self) -> str:
        said = []
        if self.put_back:
            more = len(self.put_back) - 5
            names = ", ".join(self.put_back[:5]) + (f" and {more:,} more" if more > 0 else "")
            said.append(f"from_dump has put back {names}.")
        if self.written is not None:
            said.append(f"What the script wrote is in {self.written}")
        return " ".join(said)


class Journal:
    """One process's share in a journal. The ranks of a job have one, which the last restores."""

    def __init__(self, base: Path) -> None:
        with _lock(base):
            running = (each for each in base.glob("run-*") if _has_members(each))
            names = (base / f"run-{number}" for number in itertools.count(1))
            self.folder = next(running, None) or next(n for n in names if not n.exists())
            for part in (_ENTRIES, _MEMBERS):
                (self.folder / part).mkdir(parents=True, exist_ok=True)
            member = self.folder / _MEMBERS / os.urandom(8).hex()
            self._member = FileLock(member, thread_local=False)
            self._member.acquire()
        command = [sys.executable, "-P", __file__, self._member.lock_file]
        self._watchdog = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
        )

    def keep(self, path: str, *, is_new: bool = False) -> None:
        """Note what `path` holds, unless that is known. `is_new` says that it held nothing."""
        key = self.folder / _ENTRIES / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        entry = key.with_suffix(".json")
        with _lock(self.folder.parent):
            if entry.exists():
                return
            kind, mode = "absent" if is_new else _kind(path), 0
            if kind == "file":
                shutil.rmtree(key, ignore_errors=True)
                key.mkdir()
                _link_or_copy(path, key / os.path.basename(path))
            elif kind == "folder":
                mode = stat.S_IMODE(os.stat(path).st_mode)
            draft = key.with_suffix(".partial")
            with open(draft, "w", encoding="utf-8") as file:
                json.dump({"format": _FORMAT, "path": path, "kind": kind, "mode": mode}, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, entry)

    def unshare(self, path: str, *, truncates: bool) -> None:
        """Give `path` a file of its own, so that a write reaches no other name of the old one."""
        with _lock(self.folder.parent):
            if _kind(path) != "file" or os.stat(path).st_nlink < 2:
                return
            self.keep(draft := f"{path}.amp_guard_copy")
            Path(draft).touch()
            if not truncates:
                shutil.copyfile(path, draft)
            shutil.copymode(path, draft)
            os.replace(draft, path)

    def leave(self) -> Restored | None:
        """Return what was put back, or None if another process is still running."""
        try:
            self._member.release()
            return _leave(Path(self._member.lock_file))
        finally:
            self._watchdog.kill()
            self._watchdog.communicate()

    def forget_watchdog(self) -> None:
        """Call in a forked child, which must not keep the watchdog waiting."""
        assert self._watchdog.stdin is not None
        self._watchdog.stdin.close()


def unfinished(base: Path) -> list[Path]:
    """Return the runs in `base` that were killed, and whose files have not been put back."""
    runs = (each.parent for each in sorted(base.glob(f"run-*/{_ENTRIES}")))
    return [run for run in runs if not _has_members(run)]


def restore(folder: Path) -> Restored:
    """Put every path of the journal back, and delete nothing. It may be stopped and run again."""
    with _lock(folder.parent):
        entries = {}
        for file in (folder / _ENTRIES).glob("*.json"):
            entry = json.loads(file.read_text(encoding="utf-8"))
            if entry["format"] != _FORMAT:
                raise ValueError(f"{file} has format {entry['format']}, and this version reads 1")
            entries[entry["path"]] = entry, file.with_suffix("") / os.path.basename(entry["path"])
        put_back = []
        for path, (entry, old) in sorted(entries.items(), reverse=True):
            _clear(path, entry["kind"], old, folder)
        for path, (entry, old) in sorted(entries.items()):
            if entry["kind"] == "folder" and not os.path.lexists(path):
                os.makedirs(path)
                os.chmod(path, entry["mode"])
            elif entry["kind"] == "file" and os.path.lexists(old) and not _is_same(path, old):
                _put_back(old, path)
                put_back.append(path)
        # Without its entries a journal is finished, whatever else a kill leaves of it.
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder / _ENTRIES, folder / "finished")
        for part in ("finished", _MEMBERS):
            shutil.rmtree(folder / part, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.rmdir()
    return Restored(put_back, folder / _WRITTEN if (folder / _WRITTEN).exists() else None)


def _clear(path: str, kind: str, old: Path, folder: Path) -> None:
    """Move what the script has left at `path` into the folder of written files."""
    now = _kind(path)
    is_restored = kind == "file" and (not os.path.lexists(old) or _is_same(path, old))
    if now in ("absent", "special") or is_restored or now == kind == "folder":
        return
    if now == "folder" and kind == "absent":
        # What is still in it was written by another program.
        with contextlib.suppress(OSError):
            os.rmdir(path)
        return
    file, start = Path(path), folder.parent.parent
    relative = file.relative_to(start if file.is_relative_to(start) else file.anchor)
    names = (Path(f"{folder / _WRITTEN / relative}{'~' * n}") for n in itertools.count())
    target = next(name for name in names if not os.path.lexists(name))
    target.parent.mkdir(parents=True, exist_ok=True)
    # Where the file's own folder cannot be written, it is copied, and then written over.
    with contextlib.suppress(PermissionError):
        shutil.move(path, target)


def _put_back(old: Path, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        os.replace(old, path)
    except OSError:
        shutil.copy2(old, path, follow_symlinks=False)
        old.unlink()


def _link_or_copy(path: str, target: Path) -> None:
    """Link it, which costs no space, if its folder lets `unshare` put another file there."""
    if os.access(os.path.dirname(path), os.W_OK):
        with contextlib.suppress(OSError, NotImplementedError):
            return os.link(path, target, follow_symlinks=False)
    shutil.copy2(path, target, follow_symlinks=False)


def _kind(path: str) -> str:
    try:
        mode = os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return "absent"
    if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        return "file"
    return "folder" if stat.S_ISDIR(mode) else "special"


def _is_same(path: str, old: Path) -> bool:
    return _kind(path) == "file" and os.path.samestat(os.lstat(path), os.lstat(old))


def _lock(base: Path) -> FileLock:
    base.mkdir(parents=True, exist_ok=True)
    return _locks.setdefault((os.getpid(), base), FileLock(base / ".lock"))


_locks: dict[tuple[int, Path], FileLock] = {}


def _has_members(folder: Path) -> bool:
    for member in (folder / _MEMBERS).glob("*"):
        try:
            with FileLock(member, timeout=0):
                pass
        except Timeout:
            return True
    return False


def _leave(member: Path) -> Restored | None:
    folder = member.parent.parent
    if not folder.exists():
        return None
    with _lock(folder.parent):
        member.unlink(missing_ok=True)
        return None if _has_members(folder) else restore(folder)


if __name__ == "__main__":
    sys.stdin.read()
    if said := str(_leave(Path(sys.argv[1])) or ""):
        print(f"amp_guard: {said}", file=sys.stderr)

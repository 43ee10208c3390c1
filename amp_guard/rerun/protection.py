"""Keeps every file as it was while a script runs a dump's step, and while it has those weights.

Python reports each open, rename and removal to an audit hook, which puts the old file in a
`Journal` first. Only the writers that bypass Python are wrapped. A hook cannot be removed, so it
stays, and returns at once when no file is protected.
"""

import contextlib
import gc
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from amp_guard.hooks import patch_table
from amp_guard.hooks.call_sites import is_users
from amp_guard.hooks.wrapping import wrapped
from amp_guard.rerun.journal import Journal, unfinished
from amp_guard.vocabulary.notices import logger, own_failure

FOLDER = "amp_guard_from_dump"
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC


class FileProtection:
    """Owns the process's journal. It is on while it has a holder, of which there are three kinds.

    While a *run* is open, the script changes files as it likes, and all is put back at its end. A
    guard that is *waiting* for its run defers in the same way. After the run, for as long as a
    *model* has the dump's weights, an existing file is put back as soon as the call that changed
    it returns, and new files stay. An optimizer's step outside a run ends all but the runs.
    """

    def __init__(self) -> None:
        self.base = Path()
        self._runs: set[int] = set()
        self._waiting: set[int] = set()
        self._models: set[int] = set()
        """These three have the holders' ids."""
        self._wrappers: contextlib.ExitStack | None = None
        self._journal: Journal | None = None
        self._new: set[str] = set()
        """Paths that were made outside a run, and are in no journal."""
        self._temporary: set[str] = set()
        self._lock, self._thread, self._has_hook = threading.RLock(), threading.local(), False

    def expect(self, guard: object) -> None:
        """Start early, because a trainer sets its loggers up before it calls a callback."""
        if not (self._runs or self._waiting):
            self._new.clear()
        self._hold(self._waiting, guard)

    def begin_run(self, owner: object) -> None:
        if not (self._runs or self._waiting):
            self._new.clear()
        self._runs.add(id(owner))
        self._update()
        with self._busy():
            for path in self._new:
                self._joined().keep(path, is_new=True)
            self._new.clear()

    def end_run(self, owner: object) -> None:
        self._runs.discard(id(owner))
        self._waiting.discard(id(owner))
        self._update()

    def note_restored(self, model: object) -> None:
        """A model, or an optimizer's parameters, are getting the dump's weights."""
        self._hold(self._models, model)

    def _hold(self, holders: set[int], owner: object) -> None:
        holders.add(id(owner))
        weakref.finalize(owner, self._release, holders, id(owner)).atexit = False
        self._update()

    def _release(self, holders: set[int], key: int) -> None:
        if key in holders:
            holders.discard(key)
            self._update()

    def _update(self) -> None:
        """Turn the protection on or off, and put the files back if nothing defers that."""
        if getattr(self._thread, "busy", False):
            return  # A holder was collected in the middle of a write, which will end by asking.
        with self._busy():
            if self._journal is not None and not (self._runs or self._waiting):
                journal, self._journal = self._journal, None
                try:
                    if said := str(journal.leave() or ""):
                        logger.warning("amp_guard: %s", said)
                except Exception as error:
                    own_failure(f"files are not back yet: run amp-guard restore {self.base}", error)
            is_wanted = self._runs or self._waiting or self._models
            if is_wanted and self._wrappers is None:
                self._install()
            elif not is_wanted and self._wrappers is not None:
                wrappers, self._wrappers = self._wrappers, None
                wrappers.close()

    def _install(self) -> None:
        can_write = os.access(os.curdir, os.W_OK)
        self.base = Path(os.curdir if can_write else tempfile.gettempdir()).resolve() / FOLDER
        for run in unfinished(self.base):
            logger.warning(
                "amp_guard: a killed run has left files to put back: amp-guard restore %s", run
            )
        self._wrappers, self._temporary = contextlib.ExitStack(), set()
        for owner, name in patch_table.native_writers():
            self._wrappers.enter_context(wrapped(owner, name, self._native_write))
        self._wrappers.enter_context(wrapped(Optimizer, "_optimizer_step_code", self._note_update))
        if not self._has_hook:
            self._has_hook = True
            sys.addaudithook(self._audit)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._journal is not None:
            self._journal.forget_watchdog()
            self._journal = None

    def _note_update(self, original: Callable[..., None], optimizer: Optimizer) -> None:
        original(optimizer)
        if not self._runs:
            self._waiting.clear()
            self._models.clear()
            self._update()

    def _native_write(self, original: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        given = (each for each in (*args, *named.values()) if isinstance(each, str | os.PathLike))
        if (path := next(given, None)) is not None:
            self._audit("open", (path, "w", os.O_TRUNC))
        return original(*args, **named)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Keep what the event is about to change. If that fails, so does the script's call."""
        if self._wrappers is None or (event == "open" and not args[2] & _WRITES):
            return
        if (handler := _HANDLERS.get(event)) is None or getattr(self._thread, "busy", False):
            return
        with self._busy():
            handler(self, *args)
        if not (self._runs or self._waiting) and (self._journal or not self._models):
            _after_users_call(self._update)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        with self._lock:
            was_busy, self._thread.busy = getattr(self._thread, "busy", False), True
            try:
                yield
            finally:
                self._thread.busy = was_busy

    def _joined(self) -> Journal:
        self._journal = self._journal or Journal(self.base)
        return self._journal

    def _keep(self, path: str | None) -> bool:
        """Note what the path holds, and return whether it is in the journal."""
        if path is None or path in self._new:
            return False
        if any(map(Path(path).is_relative_to, [str(self.base), *self._temporary, "/proc"])):
            return False
        if not os.path.lexists(path) and _is_cache(path):
            return False
        if not (os.path.lexists(path) or self._runs):
            self._new.add(path)
            return False
        if not (self._runs or self._waiting or self._journal):
            gc.collect()  # The models may be garbage.
            if not self._models:
                return False
        self._joined().keep(path)
        return True

    def _before_open(self, file: Any, mode: object = None, flags: int = 0) -> None:
        path = None if isinstance(file, int) else os.path.realpath(os.fsdecode(file))
        if path is not None and os.path.exists(path):
            # To replace a lock file would let two processes hold the lock.
            is_lock = path.endswith(".lock") and not os.path.getsize(path)
            if is_lock or not (os.path.isfile(path) and os.access(path, os.W_OK)):
                return
        if self._keep(path) and path is not None:
            self._joined().unshare(path, truncates=bool(flags & os.O_TRUNC))

    def _before_connect(self, database: Any) -> None:
        name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if name not in ("", ":memory:"):
            # SQLite itself opens the files that hold its latest changes.
            for suffix in ("", "-wal", "-shm", "-journal"):
                self._before_open(name + suffix)

    def _before_remove(self, name: Any, dir_fd: int | None = None) -> None:
        if (path := _path(name, dir_fd)) is None or not os.path.lexists(path):
            return
        if self.base.is_relative_to(path) and os.path.isdir(path):
            if self._journal is not None:
                raise PermissionError(f"from_dump keeps the earlier files in {self.base}")
            self.base = Path(tempfile.mkdtemp(prefix="amp_guard_"), FOLDER)
        for each in _tree(path):
            self._keep(each)

    def _before_rename(self, source: Any, target: Any, *dir_fds: int | None) -> None:
        old, new = _path(source, dir_fds[0]), _path(target, dir_fds[1])
        self._before_remove(source, dir_fds[0])
        for each in _tree(old) if old and new else ():
            self._keep(f"{new}{each.removeprefix(old or '')}")

    def _before_making(self, name: Any, dir_fd: int | None) -> None:
        if (path := _path(name, dir_fd)) is not None and not os.path.lexists(path):
            self._keep(path)

    def _note_temporary(self, path: Any) -> None:
        system_folder = os.path.realpath(tempfile.gettempdir())
        if os.path.dirname(path := os.path.realpath(os.fsdecode(path))) == system_folder:
            self._temporary.add(path)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": FileProtection._before_open,  # noqa: SLF001
    "os.truncate": lambda self, file, length: self._before_open(file),
    "sqlite3.connect": FileProtection._before_connect,  # noqa: SLF001
    "os.remove": FileProtection._before_remove,  # noqa: SLF001
    "os.rmdir": FileProtection._before_remove,  # noqa: SLF001
    "shutil.rmtree": FileProtection._before_remove,  # noqa: SLF001
    "os.rename": FileProtection._before_rename,  # noqa: SLF001
    "os.mkdir": lambda self, name, mode, dir_fd: self._before_making(name, dir_fd),
    "os.link": lambda self, source, name, _, dir_fd: self._before_making(name, dir_fd),
    "os.symlink": lambda self, source, name, dir_fd: self._before_making(name, dir_fd),
    "tempfile.mkstemp": FileProtection._note_temporary,  # noqa: SLF001
    "tempfile.mkdtemp": FileProtection._note_temporary,  # noqa: SLF001
}
FILES = FileProtection()


def _path(name: Any, dir_fd: int | None) -> str | None:
    """Return the path, with links followed up to its last part, or None if it is not known."""
    name = os.fsdecode(name)
    if dir_fd is not None and dir_fd >= 0 and not os.path.isabs(name):
        if not os.path.isdir(folder := f"/proc/self/fd/{dir_fd}"):
            return None
        name = os.path.join(folder, name)
    parent, last = os.path.split(name.rstrip(os.sep) or name)
    return os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _tree(path: str) -> Iterator[str]:
    yield path
    for folder, folders, files in () if os.path.islink(path) else os.walk(path):
        yield from (os.path.join(folder, name) for name in (*folders, *files))


def _is_cache(path: str) -> bool:
    """Return whether it is compiled Python, or lies in a hidden folder of the user's home."""
    return "__pycache__" in Path(path).parts or path.startswith(os.path.expanduser("~/."))


def _after_users_call(then: Callable[[], None]) -> None:
    """Call `then` when the user's innermost frame runs again, unless a profiler is on."""
    target = sys._getframe(1)  # noqa: SLF001
    while not is_users(target.f_code.co_filename) and target.f_back is not None:
        target = target.f_back
    is_library = not is_users(target.f_code.co_filename)

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if is_library:
            is_back = frame is target and event == "return"
        else:
            is_back = frame is target or (frame.f_back is target and event in ("call", "return"))
        if is_back:
            sys.setprofile(None)
            then()

    if sys.getprofile() is None:
        sys.setprofile(watch)

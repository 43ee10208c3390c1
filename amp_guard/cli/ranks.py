"""Carries `amp-guard run` over to the other ranks that a script starts by itself."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

import amp_guard
from amp_guard.vocabulary.options import GuardConfig

_CHILD_PATIENCE = timedelta(seconds=10)
_PEER_PATIENCE = timedelta(hours=1)


class OtherRanks(contextlib.ExitStack):
    """While entered, two ways of starting a rank start a guarded one.

    Lightning's `ddp` runs the script again in a subprocess. Its `ddp_spawn`, like many plain
    loops, hands a function to `torch.multiprocessing`. A rank that had an incident leaves a file
    in the `tally` folder.
    """

    def __init__(
        self, name: str, is_module: bool, flags: list[str], config: GuardConfig, tally: Path | None
    ) -> None:
        super().__init__()
        self._modules = (name, f"{name}.__main__") if is_module else ()
        self._path = None if is_module else os.path.realpath(name)
        self._flags = flags
        self._config = config
        self._tally = tally
        self._children: list[subprocess.Popen[Any]] = []

    def __enter__(self) -> "OtherRanks":
        # `torch.multiprocessing.spawn` is a function that hides the module of the same name.
        spawning = importlib.import_module("torch.multiprocessing.spawn")
        start = self._starting(spawning.start_processes)
        self._replace(spawning, "start_processes", start)
        self._replace(sys.modules["torch.multiprocessing"], "start_processes", start)
        self._replace(subprocess.Popen, "__init__", self._opening(subprocess.Popen.__init__))
        return self

    @property
    def were_started(self) -> bool:
        return self._tally is not None

    def report(self, found: bool) -> None:
        if found:
            _leave_mark(self._tally_folder())

    def found_something(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in self._children:
                child.wait(_CHILD_PATIENCE.total_seconds())
        return self._tally is not None and any(self._tally.iterdir())

    def _tally_folder(self) -> Path:
        if self._tally is None:
            folder = tempfile.TemporaryDirectory(prefix="amp_guard_", ignore_cleanup_errors=True)
            self._tally = Path(self.enter_context(folder))
        return self._tally

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def _is_this_script(self, command: Any) -> bool:
        if not isinstance(command, list | tuple) or len(command) < 2:
            return False
        if command[0] != sys.executable:
            return False
        if command[1] == "-m":
            return len(command) > 2 and command[2] in self._modules
        return os.path.realpath(command[1]) == self._path

    def _opening(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def open_process(process: Any, args: Any, *rest: Any, **options: Any) -> None:
            if not self._is_this_script(args):
                return original(process, args, *rest, **options)
            prefix = ["-m", "amp_guard", "run", "--tally", str(self._tally_folder()), *self._flags]
            original(process, [args[0], *prefix, *args[1:]], *rest, **options)
            self._children.append(process)

        return open_process

    def _starting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def start_processes(fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
            guarded = functools.partial(_call_guarded, self._config, self._tally_folder(), fn)
            return original(guarded, *args, **options)

        return start_processes


def _call_guarded(config: GuardConfig, tally: Path, fn: Callable[..., Any], *args: Any) -> None:
    with amp_guard.check(config=config) as guard:
        fn(*args)
    if guard.has_unrepaired:
        _leave_mark(tally)


def _leave_mark(tally: Path) -> None:
    with contextlib.suppress(OSError):  # the first process may have ended and removed the folder
        (tally / str(os.getpid())).touch()


def wait_for_torchrun_peers(*, failing: bool) -> None:
    """torchrun kills every rank when one exits with an error, even one that is saving its model.

    So each rank signs off in torchrun's own store, and one about to fail waits for the rest.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    with contextlib.suppress(KeyError, ValueError, RuntimeError):
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(address, port, timeout=_CHILD_PATIENCE)
        key = f"amp_guard/finished/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        if store.add(key, 1) == int(os.environ["WORLD_SIZE"]):
            store.set(f"{key}/all", "")
        elif failing:
            store.wait([f"{key}/all"], _PEER_PATIENCE)

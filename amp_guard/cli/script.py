"""Runs the user's script as `python` would, inside `check()`."""

import atexit
import contextlib
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import amp_guard
from amp_guard.cli.output import FOUND, WRONG_CALL, complain
from amp_guard.cli.ranks import OtherRanks, wait_for_torchrun_peers
from amp_guard.evidence import dump_command
from amp_guard.rerun import FILES
from amp_guard.vocabulary.errors import DumpError, OptionError
from amp_guard.vocabulary.numbers import counted
from amp_guard.vocabulary.options import GuardConfig

_INTERRUPTED = 130
_NOTHING_CHECKED = (
    "no model or optimizer ran in this process, so no training was checked. If the script runs its "
    "jobs in other processes, as Hydra's launchers do, put `with amp_guard.check():` in the job"
)


@dataclass(frozen=True)
class Script:
    name: str
    is_module: bool
    args: list[str]
    settings: list[str]
    """The `--set` pairs, as they were typed."""

    def require_exists(self) -> None:
        if not self.is_module:
            return _require_script(self.name)
        if self.name.endswith(".py") and os.path.isfile(self.name):
            raise OptionError(f"{self.name}: a file, not a module; leave out -m")
        # Only the top package: finding a submodule would run its package, unguarded.
        top = self.name.partition(".")[0]
        here = top and importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
        if not (here or (top and importlib.util.find_spec(top))):
            raise OptionError(f"{self.name}: no such module")

    def execute(self) -> object:
        """Run it, and return what keeps its variables alive for the guard's last look at them."""
        sys.argv = [self.name, *self.args]
        if not sys.flags.safe_path:
            folder = os.path.dirname(os.path.realpath(self.name))
            sys.path[0] = os.getcwd() if self.is_module else folder
        try:
            if self.is_module:
                return runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            return runpy.run_path(os.path.abspath(self.name), run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (0, None):
                raise
            return ending  # a clean end, which the guard should judge as one


def _require_script(path: str) -> None:
    if not os.path.exists(path):
        hint = ""
        if path == "torchrun":
            hint = "; it goes first: torchrun ... -m amp_guard run train.py"
        elif path.startswith("python") and not path.endswith(".py"):
            hint = "; name the script alone: amp-guard run train.py"
        raise OptionError(f"{path}: no such file{hint}")
    if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
        raise OptionError(f"{path}: a folder with no __main__.py; name a script in it")


def run_guarded(script: Script, config: GuardConfig, tally: Path | None) -> int:
    """Return the exit status. `tally` is given to a process that a guarded script started."""
    command = [argument for pair in script.settings for argument in ("--set", pair)]
    dump_command.script = [*(["-m"] if script.is_module else []), script.name, *script.args]
    with (
        _protecting_exit_handlers(config),
        OtherRanks(script.name, script.is_module, command, config, tally) as others,
    ):
        try:
            with amp_guard.check(config=config) as guard:
                variables = script.execute()
            del variables
        except KeyboardInterrupt as error:
            _print_traceback(error)
            return _INTERRUPTED
        except Exception as error:
            if config.from_dump and isinstance(error, DumpError):
                complain(str(error))
                return WRONG_CALL
            _print_traceback(error)
            return FOUND
        for alert in guard.alerts:
            complain(f"alert: {alert.headline}")
        if tally is not None:
            # Lightning kills the whole job when one of its processes exits with an error.
            others.report(guard.has_unrepaired)
            return 0
        found_elsewhere = others.found_something()
        if not (guard.has_checked or guard.run.history or guard.incidents or others.were_started):
            complain(_NOTHING_CHECKED)
    wait_for_torchrun_peers(failing=guard.has_unrepaired or found_elsewhere)
    if guard.incidents:
        first = guard.incidents[0]
        count = counted(len(guard.incidents), "incident")
        repaired = "" if guard.has_unrepaired else " that recover repaired"
        complain(f"{count}{repaired}, the first: {first.headline}")
    elif found_elsewhere:
        complain("a process that the script started had an incident")
    return FOUND if guard.has_unrepaired or found_elsewhere else 0


@contextlib.contextmanager
def _protecting_exit_handlers(config: GuardConfig) -> Iterator[None]:
    """Under `from_dump`, make one more run of the `atexit` handlers, which run last first."""
    if config.from_dump:
        atexit.register(FILES.end_run, atexit)
    try:
        yield
    finally:
        dump_command.script = None
        if config.from_dump:
            atexit.register(FILES.begin_run, atexit)


def _print_traceback(error: BaseException) -> None:
    """Print it as `python script.py` would have, from the script's first frame."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)

"""The command that runs a dump's step again."""

import os
import re
import shlex
import sys

_SECRET = re.compile(r"(?<![a-z])(token|secret|password|passwd|api.?key)$", re.IGNORECASE)


def command_for(dump: str) -> str:
    """With this process's script and arguments. In a notebook it is a line of Python."""
    main = sys.modules.get("__main__")
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if file is None:
        return f"with amp_guard.check(from_dump={dump!r}): ..."
    script = ["-m", spec.name.removesuffix(".__main__")] if spec else [_shorter(file)]
    setting = f"from_dump={_shorter(dump)}"
    return shlex.join(["amp-guard", "run", "--set", setting, *script, *_arguments()])


def _arguments() -> list[str]:
    """A message goes into logs, and a dump is shared, so what looks like a password is left out."""
    shown, previous = [], ""
    for argument in map(str, sys.argv[1:]):
        key, equals, _ = argument.partition("=")
        if previous.startswith("-") and _SECRET.search(previous):
            shown.append("...")
        else:
            shown.append(f"{key}=..." if equals and _SECRET.search(key) else argument)
        previous = "" if equals else argument
    return shown


def _shorter(path: str) -> str:
    """Relative only if the script, or Hydra, has not left the folder that the shell is in."""
    shell = os.environ.get("PWD", "")
    is_here = os.path.isdir(shell) and os.path.samefile(shell, os.curdir)
    return path.removeprefix(os.path.join(shell, "")) if is_here else path

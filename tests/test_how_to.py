"""The how-to page's commands run in order, and print what the page shows."""

import re
import shlex
from pathlib import Path

from tests.processes import python

PAGE = Path(__file__).parents[1] / "docs" / "how-to-fix-a-failed-run.md"


def run(session, folder):
    """In a `console` block, `(Pdb)` marks what is typed, and `...` a part of the output."""
    command, *lines = session.splitlines()
    program, *arguments = shlex.split(command.removeprefix("$ "))
    launcher = {"amp-guard": ["-m", "amp_guard"], "python": []}[program]
    typed = "".join(f"{line[6:]}\n" for line in lines if line.startswith("(Pdb) "))
    env = {"PWD": str(folder), "PYTHONBREAKPOINT": ""}
    done = python(*launcher, *arguments, cwd=folder, env=env, typed=typed)
    printed = done.stdout + done.stderr
    for line in lines:
        assert line.startswith("(Pdb) ") or line.removeprefix("... ") in printed, printed
    return done.returncode


def test_the_page_walks_from_the_failure_to_the_fix(tmp_path):
    script, statuses = tmp_path / "train.py", []
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.S | re.M):
        if kind == "py":
            script.write_text(text)
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            script.write_text(script.read_text().replace(old, new))
        else:
            statuses.append(run(text, tmp_path))
    assert statuses == [1, 0, 1, 1, 0]
    assert not (tmp_path / "model.pt").exists()

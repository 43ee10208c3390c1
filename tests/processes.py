"""New Python processes that are forked from a server, which has imported the slow libraries once.

The server never imports amp_guard and never runs a tensor op, so a process shares nothing else.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

LIBRARIES = ["torch._dynamo", "lightning.pytorch", "pytorch_lightning", "transformers.trainer"]
SECONDS = 240


def python(*arguments, cwd=".", env=None, typed=""):
    """As `subprocess.run` of `python SCRIPT ...` or `python -m MODULE ...`, with its output."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("in", "out", "err")]
        streams[0].write_text(typed)
        job = [[*map(str, arguments)], os.path.abspath(cwd), os.environ | (env or {})]
        server = _server()
        print(json.dumps([*job, [*map(str, streams)]]), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, code, *(s.read_text() for s in streams[1:]))


@functools.cache
def _server():
    pipe, env = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__]
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env, cwd="/")
    atexit.register(server.communicate)
    return server


def _next_job():
    """Returns in each child. The server answers with the child's exit status."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(arguments, cwd, env, streams):
    signal.alarm(SECONDS)
    for number, name in enumerate(streams):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [cwd]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = arguments, [os.path.dirname(os.path.abspath(arguments[0]))]
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    gc.enable()
    _become(*_next_job())

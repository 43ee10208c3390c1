"""Runs a kernel on torch's own OpenMP threads.

After each of torch's ops they spin for some milliseconds, and so keep other threads off the cores.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_Callback = ctypes.CFUNCTYPE(None)
_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags
_forked = False


def run(work: Callable[[], None], threads: int) -> bool:
    """Call `work` on that many threads, this one among them. False if they cannot be used.

    `threads` must be all of torch's, since OpenMP ends those that a smaller team leaves out.
    `work` must run no Python code, in which Ctrl-C would be raised and lost.
    """
    if _forked or sys.is_finalizing() or (parallel := _entry_point()) is None:
        return False
    parallel(_Callback(work), None, threads, 0)
    work()  # finds nothing left to do, but raises any error that the callback swallowed
    return True


@functools.cache
def _entry_point() -> Any:
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    try:
        # A fork may have come before this module's import.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        parallel = ctypes.CDLL(None).GOMP_parallel  # from the runtime that torch has loaded
        _Callback(int)  # some sandboxes forbid callbacks
    except (OSError, AttributeError, MemoryError, IndexError, ValueError):
        return None
    parallel.argtypes = _Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return None if flags & _FORKED_WITHOUT_EXEC else parallel


def _note_fork() -> None:
    """In a child, OpenMP would wait for ever for its parent's threads."""
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)

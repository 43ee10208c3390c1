"""Runs a kernel on threads of our own. The kernels share out the pieces themselves."""

import os
import queue
import threading
from collections.abc import Callable

_jobs: queue.SimpleQueue["_Offer"] = queue.SimpleQueue()
_workers = 0


class _Offer:
    """An invitation to one worker to join in, which lapses if the caller finishes first."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.running = threading.Lock()

    def accept(self) -> None:
        with self.running:
            if self.work is not None:
                self.work()

    def withdraw(self) -> None:
        self.work = None
        with self.running:
            pass


def run(work: Callable[[], None], threads: int) -> None:
    """Call `work` here and on up to `threads - 1` other threads, and wait for all that began."""
    _start_workers(threads - 1)
    offers = [_Offer(work) for _ in range(min(threads - 1, _workers))]
    try:
        for offer in offers:
            _jobs.put(offer)
        work()
    finally:
        _withdraw(offers)


def _withdraw(offers: list[_Offer]) -> None:
    try:
        for offer in offers:
            offer.withdraw()
    except BaseException:  # even on Ctrl-C, no worker may go on reading memory that is then freed
        _withdraw(offers)
        raise


def _start_workers(count: int) -> None:
    global _workers
    while _workers < count:
        try:
            threading.Thread(target=_serve, args=(_jobs,), name="amp_guard", daemon=True).start()
        except RuntimeError:  # a limit on threads, or the interpreter is shutting down
            return
        _workers += 1


def _serve(jobs: queue.SimpleQueue[_Offer]) -> None:
    while True:
        jobs.get().accept()


def _forget_workers() -> None:
    global _jobs, _workers
    _jobs, _workers = queue.SimpleQueue(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)

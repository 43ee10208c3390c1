"""Keeps a script from replacing or deleting its checkpoints while it runs a dump's step again."""

import builtins
import contextlib
import io
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import safetensors.torch
import torch

from amp_guard.hooks import compat
from amp_guard.hooks.model_tree import is_a
from amp_guard.hooks.wrapping import wrapped
from amp_guard.vocabulary.notices import logger

_SUFFIXES = frozenset(
    {".pt", ".pth", ".ckpt", ".chkpt", ".bin", ".safetensors", ".distcp", ".pkl", ".tar", ".npz"}
)
_TRAINER_SAVES = ("save_checkpoint", "save_model", "save_state", "_save_checkpoint", "push_to_hub")


class KeptCheckpoints:
    """What the script writes to an existing checkpoint goes to a temporary folder instead.

    A checkpoint is a file that has a checkpoint's suffix, or that `torch.save` is given.
    """

    def __init__(self, applies: Callable[[], bool] = lambda: True) -> None:
        self._applies, self._undo = applies, contextlib.ExitStack()
        self._scratch = self._undo.enter_context(tempfile.TemporaryDirectory(prefix="amp_guard_"))
        self._new = {Path(os.path.realpath(self._scratch))}
        """The files and folders that this run has made, and may change as it likes."""
        places: list[tuple[Any, str, Callable[..., Any]]] = [
            (torch.serialization, "_open_zipfile_writer", self._save),
            (safetensors.torch, "serialize_file", self._serialize),
            (shutil, "rmtree", self._remove),
            *((module, "open", self._open) for module in (builtins, io)),
            *((os, name, self._rename) for name in ("rename", "replace")),
            *((os, name, self._remove) for name in ("remove", "unlink")),
        ]
        for place in places:
            self._undo.enter_context(wrapped(*place))

    def close(self) -> None:
        self._applies = bool
        self._undo.close()

    def _keeps(self, path: Any, *, any_suffix: bool = False) -> bool:
        if not (isinstance(path, str | bytes | os.PathLike) and self._applies()):
            return False
        target = Path(os.path.realpath(os.fsdecode(path)))
        if not os.path.exists(target):
            self._new.add(target)
        files = filter(Path.is_file, target.rglob("*")) if os.path.isdir(target) else [target]
        old = (file for file in files if self._new.isdisjoint([file, *file.parents]))
        if not any(any_suffix or _SUFFIXES.intersection(file.suffixes) for file in old):
            return False
        logger.warning("amp_guard: from_dump leaves %s as it was", os.fsdecode(path))
        return True

    def _target(self, path: Any, *, any_suffix: bool = False) -> Any:
        kept = self._keeps(path, any_suffix=any_suffix)
        return os.path.join(self._scratch, "unwanted") if kept else path

    def _save(self, original: Any, file: Any) -> Any:
        return original(self._target(file, any_suffix=True))

    def _serialize(self, original: Any, tensors: Any, filename: Any, **named: Any) -> Any:
        return original(tensors, self._target(filename, any_suffix=True), **named)

    def _open(self, original: Any, file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
        return original(self._target(file) if "w" in mode else file, mode, *rest, **named)

    def _rename(self, original: Any, src: Any, dst: Any, **named: Any) -> None:
        if self._keeps(src):
            return
        if not self._keeps(dst):
            original(src, dst, **named)
        elif os.path.isfile(src):
            os.remove(src)

    def _remove(self, original: Any, path: Any, *rest: Any, **named: Any) -> None:
        if named.get("dir_fd") is not None or not self._keeps(path):
            original(path, *rest, **named)


def keep_checkpoints_during(error: BaseException) -> None:
    """In the `except` and `finally` blocks that it passes, which often save, until it is freed."""
    reference = weakref.ref(error)
    weakref.finalize(error, KeptCheckpoints(lambda: _is_being_handled(reference())).close)


def stop_trainers_saving() -> None:
    """For good, as their models now get a dump's weights. They also save to remote storage."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        trainer = compat.first_local(frame) if frame.f_code.co_varnames[:1] == ("self",) else None
        if is_a(trainer, "Trainer") and any(map(_is_library, type(trainer).__mro__)):
            vars(trainer).update({n: _decline for n in _TRAINER_SAVES if hasattr(trainer, n)})
            # Lightning's callbacks also delete older checkpoints, and move the link to the last.
            for callback in getattr(trainer, "checkpoint_callbacks", ()):
                trainer.callbacks = [each for each in trainer.callbacks if each is not callback]  # type: ignore[union-attr]
        frame = frame.f_back


def _is_library(kind: type) -> bool:
    return kind.__module__.startswith(("lightning", "pytorch_lightning", "transformers"))


def _decline(*args: Any, **named: Any) -> None:
    logger.warning("amp_guard: this Trainer has run with from_dump, so it saves nothing")


def _is_being_handled(error: BaseException | None) -> bool:
    current = sys.exception()
    while current is not None and current is not error:
        current = current.__context__
    return current is not None

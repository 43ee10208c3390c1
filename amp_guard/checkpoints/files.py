"""Which files make up a checkpoint, and what each of them holds."""

import json
import os
from pathlib import Path

from amp_guard.checkpoints.safetensors_file import is_safetensors, list_safetensors
from amp_guard.checkpoints.stored import Stored
from amp_guard.checkpoints.torch_file import is_torch_file, list_torch_file
from amp_guard.vocabulary.errors import DumpError, require_size

MAX_INDEX_BYTES = 2**26

_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")
# What Hugging Face's Trainer pickles beside the tensors.
_NOT_TENSORS = ("training_args", "rng_state")


def checkpoint_files(path: Path) -> list[Path]:
    """A file itself, the shards that an index names, or the checkpoint files in a folder."""
    if not os.path.exists(path):
        raise DumpError(f"{path}: no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise DumpError(f"{path}: not a regular file")
        return _shards(path) if path.suffix == ".json" else [path]
    entries = [entry for entry in path.iterdir() if entry.is_file()]
    files = {e for e in entries if e.suffix in _SUFFIXES and not e.name.startswith(_NOT_TENSORS)}
    for entry in entries:
        if entry.name.endswith(".index.json"):
            files.update(_shards(entry))
    if any(entry.suffix == ".distcp" for entry in entries):
        raise DumpError(
            f"{path}: a torch.distributed.checkpoint folder; convert it first, with "
            "python -m torch.distributed.checkpoint.format_utils dcp_to_torch"
        )
    if not files:
        raise DumpError(f"{path}: holds no checkpoint ({', '.join(_SUFFIXES)})")
    return sorted(files)


def list_tensors(path: Path) -> list[Stored]:
    """By the file's first bytes, whatever it is called."""
    with open(path, "rb") as file:
        head = file.read(64)
    if is_safetensors(head):
        return list_safetensors(path)
    if is_torch_file(head):
        return list_torch_file(path)
    if head.startswith(b"version https://git-lfs"):
        raise DumpError(f"{path}: a Git LFS pointer; fetch the file with git lfs pull")
    raise DumpError(f"{path}: {'not a safetensors or torch.save file' if head else 'empty'}")


def _shards(index: Path) -> list[Path]:
    require_size(index, index.stat().st_size, MAX_INDEX_BYTES, "of index")
    try:
        names = sorted(
            {Path(name) for name in json.loads(index.read_bytes())["weight_map"].values()}
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DumpError(f"{index}: cut short, or not an index with a weight_map") from None
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise DumpError(f"{index}: names a shard outside its folder, {str(name)!r}")
        if not os.path.isfile(index.parent / name):
            raise DumpError(f"{index}: its shard {str(name)!r} is missing")
    return [index.parent / name for name in names]

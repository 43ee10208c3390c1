"""Which files make up a checkpoint, and what each of them holds."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from amp_guard.checkpoints import distributed_folder
from amp_guard.checkpoints.distributed_folder import DATA, METADATA, is_metadata, shard_path
from amp_guard.checkpoints.safetensors_file import is_safetensors, list_safetensors
from amp_guard.checkpoints.stored import Stored, parsing
from amp_guard.checkpoints.torch_file import ZIP, ForeignFile, is_legacy, list_legacy, list_zip
from amp_guard.vocabulary.errors import DumpError, require_size

MAX_INDEX_BYTES = 2**26

_OWN_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")
# Token files, archives and other pickles have these too.
_COMMON_SUFFIXES = (".bin", ".tar", ".pkl")
_SUFFIXES = _OWN_SUFFIXES + _COMMON_SUFFIXES
_DUMP_FILES = ("incident.json", "stack.txt")


@dataclass
class CheckpointFiles:
    paths: list[Path] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """A line for each subfolder or index whose checkpoint is not whole."""

    @property
    def size(self) -> int:
        folders = {path.parent for path in self.paths if is_metadata(path)}
        files = [*self.paths, *(file for folder in folders for file in folder.glob(f"*{DATA}"))]
        return sum(file.stat().st_size for file in files if file.is_file())


def checkpoint_files(path: Path) -> CheckpointFiles:
    """Return a file itself, the shards that an index names, or the checkpoints under a folder."""
    if not os.path.exists(path):
        raise DumpError(f"{path}: no such file or folder")
    if path.is_dir():
        return _search(path)
    if path.suffix == DATA:  # only the folder's metadata says what is in it
        return CheckpointFiles(_metadata(path.parent))
    return CheckpointFiles(_shards(path) if path.suffix == ".json" and path.is_file() else [path])


def list_tensors(path: Path) -> list[Stored]:
    """List a file's tensors. Its first bytes tell its format, whatever it is called."""
    if not path.is_file():
        raise DumpError(f"{path}: {'not a regular file' if path.exists() else 'a broken link'}")
    with parsing(path):
        if is_metadata(path):
            return distributed_folder.list_distributed(path)
        with open(path, "rb") as file:
            head = file.read(64)
            file.seek(0)
            if head.startswith(ZIP):
                return list_zip(file, path)
            if is_legacy(head):
                return list_legacy(file, path)
        if is_safetensors(head):
            return list_safetensors(path)
    if head.startswith(b"version https://git-lfs"):
        raise DumpError(f"{path}: a Git LFS pointer; fetch the file with git lfs pull")
    if not head:
        raise DumpError(f"{path}: empty")
    raise ForeignFile(f"{path}: not a safetensors or torch.save file")


def may_be_foreign(path: Path) -> bool:
    """Whether its name leaves open that the file was never meant to be a checkpoint."""
    return path.suffix.lower() in _COMMON_SUFFIXES and "pytorch_model" not in path.name


def _search(top: Path) -> CheckpointFiles:
    found = CheckpointFiles()
    pending, seen = [top], set()
    while pending:
        folder = pending.pop()
        if (real := os.path.realpath(folder)) in seen:  # links may form a loop
            continue
        seen.add(real)
        try:
            with parsing(folder):
                # Hidden ones are tools' own: `.git`, `.cache`, and the `._` files of macOS.
                entries = sorted(e for e in folder.iterdir() if not e.name.startswith("."))
                pending += reversed([e for e in entries if e.is_dir() and not _is_dump(e)])
                found.paths += _files_among([entry for entry in entries if not entry.is_dir()])
        except DumpError as error:
            if folder is top:
                raise
            found.unreadable.append(str(error))
    if not found.paths:
        nothing = f"{top}: holds no checkpoint ({', '.join((*_SUFFIXES, DATA))})"
        raise DumpError(next(iter(found.unreadable), nothing))
    # A link such as `last.ckpt` is read once, under its target's own name if that is here too.
    by_target = {os.path.realpath(p): p for p in sorted(found.paths, key=Path.is_symlink)[::-1]}
    found.paths = sorted(by_target.values())
    return found


def _is_dump(folder: Path) -> bool:
    """The guard writes its dumps beside the checkpoints, and they hold bad values on purpose."""
    return all(os.path.exists(folder / name) for name in _DUMP_FILES)


def _files_among(entries: list[Path]) -> set[Path]:
    files = {entry for entry in entries if entry.suffix.lower() in _SUFFIXES}
    indexes = [entry for entry in entries if entry.name.endswith(".index.json")]
    # A download of one format often comes with the other format's index.
    begun = [i for i in indexes if any((i.parent / name).exists() for name in _shard_names(i))]
    for index in begun or indexes:
        files.update(_shards(index))
    if any(entry.suffix == DATA for entry in entries):
        files.update(_metadata(entries[0].parent))
    return files


def _metadata(folder: Path) -> list[Path]:
    if (folder / METADATA).exists():
        return [folder / METADATA]
    if by_rank := sorted(filter(is_metadata, folder.iterdir())):
        return by_rank
    raise DumpError(
        f"{folder}: has {DATA} files but no {METADATA}; the save did not finish, "
        "or a copy left out hidden files"
    )


def _shards(index: Path) -> list[Path]:
    return [shard_path(index, name) for name in _shard_names(index)]


def _shard_names(index: Path) -> list[str]:
    require_size(index, index.stat().st_size, MAX_INDEX_BYTES, "of index")
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({str(Path(name)) for name in names})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise DumpError(f"{index}: cut short, or not an index with a weight_map") from None

"""Dumps: one incident's evidence as a folder, written atomically and without pickle."""

from amp_guard.evidence.dump_reader import Dump, load_dump
from amp_guard.evidence.dump_writer import write_dump

__all__ = ["Dump", "load_dump", "write_dump"]

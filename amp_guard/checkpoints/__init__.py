"""Finds NaN, infinities and values beyond float16 in checkpoint files, without loading them."""

from amp_guard.checkpoints.files import checkpoint_files
from amp_guard.checkpoints.scan import BadEntry, CheckpointScan, scan_checkpoint

__all__ = ["BadEntry", "CheckpointScan", "checkpoint_files", "scan_checkpoint"]

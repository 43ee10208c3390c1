"""Finds NaN, infinities and values beyond float16 in checkpoint files, without loading them."""

from amp_guard.checkpoints.files import checkpoint_files
from amp_guard.checkpoints.scan import CheckpointScan, Finding, scan_checkpoint

__all__ = ["CheckpointScan", "Finding", "checkpoint_files", "scan_checkpoint"]

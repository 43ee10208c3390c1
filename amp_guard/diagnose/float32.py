"""Pickles of `keep_float32` models from release 0.1.0 name this module."""

from amp_guard.float32.keep import Float32Handle, _Float32Forward, keep_float32

__all__ = ["Float32Handle", "_Float32Forward", "keep_float32"]

"""Finds the op that made a bad value: live under the op tracer, or by record and replay."""

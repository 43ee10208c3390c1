"""Offline HTML pages: one file each, with no script and no request."""

from amp_guard.evidence.page.rendering import render_template

__all__ = ["render_template"]

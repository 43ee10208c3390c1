"""Pickles of audits from release 0.1.0 name this package."""

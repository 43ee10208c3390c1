"""Pickles of audits from release 0.1.0 name this module."""

from amp_guard.auditing.records import AuditRecord, Finding, Fit, ModuleAudit, Spread

__all__ = ["AuditRecord", "Finding", "Fit", "ModuleAudit", "Spread"]

"""An audit in words and as a table. The page and the notebook show the same words."""

import json
import math

from amp_guard.diagnose.audit.records import AuditRecord, Finding, ModuleAudit, Spread
from amp_guard.evidence.page.numbers import number

ROWS = 12
_FINDINGS = 12
_AMPLE = 100
_BLANK = "-"


def render(audit: AuditRecord, rows: int | None = ROWS) -> str:
    lines = [headline(audit), ""]
    facts = [(label, [text]) for label, text in measurements(audit)]
    findings = [f"{place(finding)}: {finding.message}" for finding in audit.findings]
    if rows is not None and len(findings) > _FINDINGS:
        findings[_FINDINGS:] = [f"and {len(findings) - _FINDINGS} more, in .findings"]
    for label, texts in [*facts, ("found", findings), ("fix", fix(audit)), ("note", audit.notes)]:
        for index, text in enumerate(texts):
            lines.append(f"  {'' if index else label:<12}{text}".rstrip())

    shown = notable(audit, rows)
    header, *body = table(audit, shown)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines.append("")
    for name, *cells in [header, *body]:
        numbers = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        lines.append("  ".join(["", name.ljust(widths[0]), *numbers]))
    lines += ["", *(f"  {line}" for line in legend(audit, shown))]
    return "\n".join(lines)


def headline(audit: AuditRecord) -> str:
    start = f"{audit.model} in {audit.dtype}"
    kinds = {finding.kind for finding in audit.findings}
    if "float32" in kinds:
        return f"{start}: it is not finite in float32 either"
    if not audit.verified:
        return f"{start}: no set of modules kept in float32 cures it"
    if count := len(audit.keep_float32):
        modules = f"{count} module{'s' * (count > 1)}"
        return f"{start}: keep {modules} in float32 ({percent(audit.kept_share)} of the weights)"
    if "lost_updates" in kinds:
        return f"{start}: updates are too small to move the weights"
    if "gradient_underflow" in kinds:
        return f"{start}: it needs a loss scale"
    return f"{start}: no fault found"


def measurements(audit: AuditRecord) -> list[tuple[str, str]]:
    loss = f"{audit.float32_loss:.5g} in float32"
    if audit.autocast_loss is not None:
        loss += f", {_loss(audit.autocast_loss, audit.float32_loss)} in {audit.dtype}"
    if audit.keep_float32 and audit.fixed_loss is not None:
        loss += f", {_loss(audit.fixed_loss, audit.float32_loss)} with the fix"
    facts = [("loss", loss)]
    if audit.gradient_error is not None:
        fixed = " with the fix" if audit.keep_float32 else ""
        facts.append(("gradients", f"{percent(audit.gradient_error)} off float32's{fixed}"))
        if audit.loss_scale_range:
            low, high = map(scale, audit.loss_scale_range)
            facts.append(("loss scale", f"{scale(audit.loss_scale)}; the range is {low} to {high}"))
    if audit.first_jump is not None:
        facts.append(("first jump", label(audit.first_jump)))
    return facts


def fix(audit: AuditRecord) -> list[str]:
    """Lines of code."""
    lines = []
    if audit.keep_float32:
        names = [json.dumps(name, ensure_ascii=False) for name in audit.keep_float32]
        lines = [f"amp_guard.keep_float32(model, [{', '.join(names)}])"]
        if len(lines[0]) > 88:
            lines = ["amp_guard.keep_float32(model, [", *(f"    {name}," for name in names), "])"]
    if audit.loss_scale != 1:
        device = max(audit.device.split(", "), key=lambda name: name != "cpu")
        power = round(math.log2(audit.loss_scale))
        lines.append(f'scaler = torch.amp.GradScaler("{device}", init_scale=2.0**{power})')
    return lines


def notable(audit: AuditRecord, rows: int | None) -> list[ModuleAudit]:
    """The modules that are named, have little headroom or much error, in running order."""
    named = {*audit.keep_float32, *(finding.module for finding in audit.findings)}
    modules = list(audit.modules.values())
    ranked = sorted(
        modules,
        key=lambda m: (m.name not in named, min(m.headroom or _AMPLE, _AMPLE), -(m.error or 0)),
    )
    chosen = {module.name for module in ranked[:rows]}
    return [module for module in modules if module.name in chosen]


def table(audit: AuditRecord, modules: list[ModuleAudit]) -> list[list[str]]:
    """The header, then a row for each module."""
    updates = any(module.lost_updates is not None for module in audit.modules.values())
    header = ["module", "peak", "headroom", "tiny", "tiny grads", "error"]
    header += ["fixed"] * bool(audit.keep_float32) + ["grad error"] + ["lost updates"] * updates
    rows = [header]
    for module in modules:
        cells = {
            "module": label(module.name) + " *" * (module.name in audit.keep_float32),
            "peak": _BLANK if module.peak is None else number(module.peak),
            "headroom": times(module.headroom),
            "tiny": _tiny(module.activations, audit.dtype),
            "tiny grads": _tiny(module.gradients or module.weight_gradients, audit.dtype),
            "error": percent(module.error),
            "fixed": percent(module.fixed_error),
            "grad error": percent(module.gradient_error),
            "lost updates": percent(module.lost_updates),
        }
        rows.append([cells[column] for column in header])
    return rows


def legend(audit: AuditRecord, shown: list[ModuleAudit]) -> list[str]:
    lines = ["*: keep in float32."] * bool(audit.keep_float32)
    lines.append(f"tiny: would flush to zero / go subnormal in {audit.dtype}, with no loss scale.")
    if len(shown) < len(audit.modules):
        lines.append(f"{len(shown)} of {len(audit.modules)} modules; .table(None) shows all.")
    return lines


def label(name: str) -> str:
    return name or "(the model)"


def place(finding: Finding) -> str:
    return "the loss" if finding.module is None else label(finding.module)


def percent(share: float | None) -> str:
    if share is None:
        return _BLANK
    if not math.isfinite(share):
        return "not finite"
    if 0 < share < 1e-4:
        return "<0.01%"
    return f"{share * 100:.2g}%" if share < 0.1 else f"{number(round(share * 100))}%"


def times(headroom: float | None) -> str:
    if headroom is None:
        return _BLANK
    return f"{headroom:,.0f}x" if 10 <= headroom < 1e6 else f"{headroom:.2g}x"


def scale(value: float) -> str:
    return f"{value:,.0f}" if value <= 2**16 else f"2^{round(math.log2(value))}"


def _tiny(spread: Spread | None, dtype: str) -> str:
    if spread is None:
        return _BLANK
    fit = spread.fits[dtype]
    return f"{fit.flushed:.0%} / {fit.subnormal:.0%}"


def _loss(value: float, exact: float) -> str:
    if not math.isfinite(value) or not exact:
        return number(value)
    return f"{value:.5g} ({percent(abs(value / exact - 1))} off)"

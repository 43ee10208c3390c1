"""`amp_guard.audit` and its result."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from amp_guard.auditing import arguments, page, text
from amp_guard.auditing.procedure import ModelAudit
from amp_guard.auditing.records import AuditRecord
from amp_guard.auditing.subject import Subject
from amp_guard.evidence.dump_json import encode
from amp_guard.hooks.patches import unobserved
from amp_guard.vocabulary import parsing

FORMAT = 1


class Audit(AuditRecord):
    """What `audit` found. It prints as a table and renders in a notebook."""

    def table(self, rows: int | None = text.ROWS) -> str:
        """The verdict and the `rows` modules that matter most; None shows them all."""
        return text.render(self, None if rows is None else parsing.integer("rows", rows))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data, in which a non-finite number is `"nan"`, `"inf"` or `"-inf"`."""
        return {"format": FORMAT, **encode(self)}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write a `.json` file, or an `.html` page that needs no network."""
        path = Path(path)
        if path.suffix.lower() == ".json":
            content = json.dumps(self.to_dict(), allow_nan=False)
        elif path.suffix.lower() in (".html", ".htm"):
            content = page.render(self)
        else:
            raise ValueError(f"cannot tell what to write to {path}: end it in .json or .html.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8", errors="backslashreplace")
        return path

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return page.render_cell(self)


def audit(
    model: torch.nn.Module,
    loss_fn: Callable[..., torch.Tensor],
    dtype: torch.dtype | str = torch.float16,
    *,
    batches: Iterable[Any] | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    margin: float = 2.0,
) -> Audit:
    """Say what will break under autocast to `dtype`, and find a fix that is seen to work.

    ```python
    result = amp_guard.audit(model, lambda: model(**batch).loss)
    amp_guard.keep_float32(model, result.keep_float32)
    scaler = torch.amp.GradScaler("cuda", init_scale=result.loss_scale)
    ```

    `loss_fn()` runs a forward pass and returns the loss, with no autocast or backward of its own.
    With `batches`, a few of them, it is called as `loss_fn(batch)` on each. It is called several
    times. The model, its gradients and the global random generators are left as they were.

    With `optimizer`, its next step is rehearsed on copies, to find updates that are too small to
    move a weight. A module is kept in float32 if `margin` times its peak would overflow.
    """
    dtype = arguments.narrow_dtype(dtype)
    margin = parsing.number("margin", margin, least=1)
    arguments.check_model(model)
    if optimizer is not None:
        arguments.check_optimizer(optimizer, model)
    with unobserved():
        subject = Subject(model, arguments.steps_of(loss_fn, batches), dtype)
        return Audit(**vars(ModelAudit(subject, optimizer, margin).run()))

"""Figures of each top-level block, for a trainer's loggers."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from amp_guard import measure
from amp_guard.alerts.sampling import Sample, updated_by
from amp_guard.core.listener import Listener
from amp_guard.core.view import StepView, UpdateView
from amp_guard.hooks import compat, model_tree
from amp_guard.hooks.tensor_parts import holds_floats
from amp_guard.vocabulary.numbers import worse
from amp_guard.vocabulary.options import GuardConfig

_ELEMENTS = 1024
"""Of each tensor, for the size of its update. A copy of the weights would double their memory."""


class BlockSeries(Listener):
    """It measures the first update of each optimizer, and the last before the metrics are due."""

    reads_weights = True

    def __init__(self) -> None:
        self._optimizers, self._measured = 1, 0
        self._is_late = False
        """The figures come from a device, and so a step after they were measured."""
        self._before: tuple[list[int], Sample] | None = None

    @staticmethod
    def is_on(config: GuardConfig) -> bool:
        return config.log_layers

    def next_step(self, step: int, config: GuardConfig) -> int:
        if self._measured <= self._optimizers:
            return step
        due = ((step + self._is_late) // config.log_every + 1) * config.log_every
        return max(step, due - self._optimizers - self._is_late)

    def before_update(self, view: StepView, update: UpdateView | None) -> None:
        if self._before is None:  # A closure may be called several times in one update.
            weights = list(filter(holds_floats, updated_by(view, update)))
            self._before = list(map(id, weights)), Sample(weights, _ELEMENTS)

    def after_update(self, view: StepView, update: UpdateView | None) -> None:
        (ids, old), self._before = self._before or ([], None), None
        self._optimizers, self._measured = max(len(view.optimizers), 1), self._measured + 1
        own = updated_by(view, update)
        scan = update.written.scan if update and update.written else measure.scan_peaks(own)
        weights = list(filter(holds_floats, own))
        is_same = old is not None and list(map(id, weights)) == ids
        samples = [old, Sample(weights, _ELEMENTS)] if old and is_same else []
        sizes = {id(weight): compat.local(weight).numel() for weight in weights}
        blocks = {name: list(map(id, ps)) for name, ps in blocks_of(view.names().models).items()}
        keys, gradients = list(map(id, own)), _gradient_squares(view)

        def add_figures() -> None:
            peaks = dict(zip(keys, scan.peaks.tolist(), strict=False))
            updates = _update_squares(sizes, *samples) if samples else {}
            view.add_metrics(_figures(blocks, peaks, gradients, updates))

        self._is_late = not scan.ready
        view.when_read([scan, *(each for sample in samples for each in sample.scans)], add_figures)

    def before_exit(self, view: StepView) -> None:
        self._before = None


def _figures(
    blocks: dict[str, list[int]],
    peaks: dict[int, float],
    gradients: dict[int, float],
    updates: dict[int, float],
) -> dict[str, float]:
    """Return the metrics of each block. All the keys that are integers are ids of parameters."""
    figures: dict[str, float] = defaultdict(float)
    for block, parameters in blocks.items():
        ids = [key for key in parameters if key in peaks]
        for name, squares in ("grad_norm", gradients), ("update_norm", updates):
            if known := [squares[key] for key in ids if key in squares]:
                figures[f"layers/{block}/{name}"] = math.sqrt(sum(known))
        for key in ids:
            name = f"layers/{block}/weight_peak"
            figures[name] = worse(figures[name], peaks[key])
    return figures


def _gradient_squares(view: StepView) -> dict[int, float]:
    """Unscaled and before clipping, by the parameter's id."""
    found: dict[int, float] = {}
    for each in view.gradients.scans:
        scale = (view.loss_scale if each.scaled else None) or 1.0
        squares = np.where(np.isfinite(each.scan.peaks), each.scan.squares / scale**2, np.nan)
        found.update(zip(map(id, each.parameters), squares.tolist(), strict=True))
    return found


def _update_squares(sizes: dict[int, int], old: Sample, new: Sample) -> dict[int, float]:
    with np.errstate(all="ignore"):
        return {
            key: float(np.mean(np.square(now - then))) * size
            for (key, size), then, now in zip(
                sizes.items(), old.values(), new.values(), strict=True
            )
        }


def blocks_of(models: list[nn.Module]) -> dict[str, list[Tensor]]:
    """Each layer of a stack is a block, and so is each largest part that holds no stack.

    A tied weight belongs to the first block that has it.
    """
    trained = [model for model in models if model_tree.has_parameters(model, True)]
    blocks: dict[str, list[Tensor]] = {}
    seen: set[int] = set()
    kinds: Counter[str] = Counter()
    for model in trained:
        kind = type(model).__name__
        kinds[kind] += 1
        numbered = kind if kinds[kind] == 1 else f"{kind}_{kinds[kind]}"
        prefix = numbered if len(trained) > 1 else ""
        for name, parameters in _split(model, prefix, is_top=True):
            blocks[name] = [p for p in parameters if id(p) not in seen]
            seen.update(map(id, parameters))
    return {name: parameters for name, parameters in blocks.items() if parameters}


def _split(module: nn.Module, name: str, is_top: bool) -> Iterator[tuple[str, list[Tensor]]]:
    module = model_tree.unwrap(module)
    if not (is_top or any(map(_is_stack, model_tree.walk(module)))):
        yield name, list(module.parameters())
        return
    for key, parameter in module.named_parameters(recurse=False):
        yield f"{name}.{key}".removeprefix("."), [parameter]
    children = _children(module)
    for key, child in children.items():
        path = f"{name}.{key}".removeprefix(".")
        if _is_stack(module):
            yield path, list(child.parameters())
        else:
            # An only child, as in a LightningModule around a net, is the model itself.
            is_model = is_top and len(children) == 1 and bool(_children(child))
            yield from _split(child, path, is_model)


def _children(module: nn.Module) -> dict[str, nn.Module]:
    children = module.named_children()
    return {key: child for key, child in children if model_tree.has_parameters(child)}


def _is_stack(module: nn.Module) -> bool:
    """A list of layers, or a container in which one kind of composite layer repeats."""
    children = [model_tree.unwrap(child) for child in _children(module).values()]
    if isinstance(module, nn.ModuleList):
        return bool(children)
    if not isinstance(module, nn.Sequential | nn.ModuleDict):
        return False
    kinds = Counter(type(child) for child in children if _children(child))
    return max(kinds.values(), default=0) > 1

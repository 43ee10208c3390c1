"""Follows model calls: puts each root on the tape, and looks at what modules return."""

import sys
import weakref
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from amp_guard import measure
from amp_guard.cycle import by_hand, tidying
from amp_guard.cycle.checks import OutputCheck, is_floating
from amp_guard.cycle.cycle import Cycle
from amp_guard.cycle.instruments import stands_down
from amp_guard.cycle.updates import Updates
from amp_guard.cycle.verdict import judge
from amp_guard.hooks import call_sites, compat, model_tree, patches
from amp_guard.hooks.patches import Finish
from amp_guard.replay.recording import RecordedCall
from amp_guard.replay.state import RandomState
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.notices import warn_once

_owners: WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = WeakKeyDictionary()
_writes_its_input: WeakSet[nn.Module] = WeakSet()


class Forward:
    def __init__(self, cycle: Cycle, updates: Updates) -> None:
        self._cycle, self._updates = cycle, updates
        self._probe = cycle.instruments.shield(self._probe_outputs)
        self._leave = cycle.instruments.shield(self._leave_root)

    def module_call(self, module: nn.Module, args: Any, kwargs: Any) -> Finish | None:
        cycle = self._cycle
        if not cycle.inside_root:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                cycle.ddp = weakref.ref(module)
            if _is_redirected(module) or stands_down():
                return None
            if model_tree.has_parameters(module):
                return self._enter_root(module, [module], args, kwargs)
        if not (self._probing and (cycle.inside_root or cycle.window.models)):
            return None
        return partial(self._probe, module)

    def compiled_call(self, function: Any, args: Any, kwargs: Any) -> Finish | None:
        """A compiled function is one entry, like a model: a replay runs it eagerly."""
        if self._cycle.inside_root or self._updates.is_running() or stands_down():
            return None
        owner = getattr(function, "__self__", None)
        if isinstance(owner, nn.Module) and model_tree.has_parameters(owner):
            return self._enter_root(function, [owner], args, kwargs)
        return self._enter_root(function, self._cycle.models_behind(function), args, kwargs)

    def check_outputs(self, outputs: Any) -> None:
        """Judge what a validation, test or predict step returned, and all that led to it."""
        cycle = self._cycle
        if cycle.covered:
            if tensors := list(filter(is_floating, tensors_in(outputs))):
                cycle.window.waiting.append(OutputCheck(tensors, cycle.tape, call_sites.here()))
            tidying.tidy(cycle, with_verdict=True)

    @property
    def _probing(self) -> bool:
        config = self._cycle.config
        wanted = config.depth == "module" or any(w.target == "outputs" for w in config.watch)
        return self._cycle.covered and wanted

    def _enter_root(
        self, function: Any, roots: list[nn.Module], args: Any, kwargs: Any
    ) -> Finish | None:
        cycle, recorder = self._cycle, self._cycle.instruments.recorder
        if self._updates.is_running():
            return None
        with_grad = torch.is_grad_enabled()
        if not with_grad and recorder.note_custom_function():
            return self._deafen(None, None)
        by_hand.catch_up(cycle)
        for root in roots:
            model = self._owner(root)
            cycle.adopt(model, trained=with_grad and model_tree.is_trainable(root))
            if cycle.covered and (with_grad or root.training):
                cycle.window.hold(model, cycle.run, every_buffer=cycle.config.skip_bad_steps > 0)
        if not cycle.covered:
            return self._deafen(None, None)
        cycle.window.site = site = call_sites.here()
        name = getattr(function, "__name__", type(function).__name__)
        entry = cycle.tape.add(function, name, args, kwargs, site)
        entry.is_model, entry.random = True, RandomState.capture()
        entry.nodes = range(compat.next_sequence_nr(), sys.maxsize)
        module = function if isinstance(function, nn.Module) else None
        if module is not None:
            entry.training = module.training
            for tensor, _ in entry.versions if module in _writes_its_input else ():
                recorder.save(tensor)
        elif roots and getattr(function, "__self__", None) is roots[0]:
            entry.site = site._replace(modules=[weakref.ref(roots[0]), *site.modules])
        probes_in_vain = self._probing and cycle.tracer is None and not cycle.run.history
        if probes_in_vain and (module is None or model_tree.is_compiled(module)):
            warn_once("module outputs inside compiled code are not looked at.")
        return self._deafen(entry, roots[0] if roots else None)

    def _deafen(self, entry: RecordedCall | None, module: nn.Module | None) -> Finish:
        self._cycle.inside_root = True
        patches.thread.deaf = not self._probing
        self._cycle.instruments.lift()
        return partial(self._leave, entry, module)

    def _leave_root(
        self, entry: RecordedCall | None, module: nn.Module | None, result: Any, ok: bool
    ) -> None:
        cycle, window = self._cycle, self._cycle.window
        cycle.inside_root = patches.thread.deaf = False
        cycle.instruments.lower()
        if entry is None or not entry.on_tape:
            return
        entry.nodes = range(entry.nodes.start, compat.next_sequence_nr())
        if not ok:
            return
        cycle.tape.finish(entry, result)
        if module is None:
            return tidying.after_call(cycle, idle=False, deferred=False)
        if any(compat.version(tensor) != version for tensor, version in entry.versions):
            _writes_its_input.add(module)
        outputs = list(filter(is_floating, tensors_in(result)))
        idle, postponed = not entry.modes.grad, False
        if self._probing:
            self._probe_outputs(module, outputs, True)
        elif cycle.is_shown("outputs"):
            self._show(module, outputs)
        given = [t for t, version in entry.versions if compat.version(t) == version]
        # Labels with gaps, handed on as they came, would cost a replay for each batch.
        made = [t for t in outputs if not any(t is other for other in given)] if idle else []
        if made:
            check = OutputCheck(made, cycle.tape, entry.site)
            window.waiting.append(check)
            window.probes.note(model_tree.unwrap(module), check.scan)
            postponed = not check.scan.ready
            # A teacher's output is part of a step, which may be dropped or has to be agreed on.
            if not (postponed or check.scan.finite or cycle.waits_for_update()):
                judge(cycle)
        elif outputs and not (idle or self._probing):
            window.probes.note(model_tree.unwrap(module), measure.scan_peaks(outputs))
        tidying.after_call(cycle, idle=idle, deferred=postponed)

    def _probe_outputs(self, module: nn.Module, result: Any, ok: bool) -> None:
        cycle = self._cycle
        if not ok or compat.in_functorch() or measure.capturing():
            return
        outputs = list(filter(is_floating, tensors_in(result)))
        tell = self._log_gradient if cycle.logs_tensors else None
        for tensor in outputs:
            cycle.window.probes.probe(module, tensor, tell)
        if cycle.is_shown("outputs") and model_tree.unwrap(module) is module:
            self._show(module, outputs)

    def _show(self, module: nn.Module, outputs: list[torch.Tensor]) -> None:
        name = self._cycle.catalog().modules.get(model_tree.unwrap(module))
        if name is not None and outputs:
            self._cycle.show("outputs", [name] * len(outputs), outputs)

    def _log_gradient(self, module: nn.Module, gradient: torch.Tensor) -> None:
        name = self._cycle.catalog().modules.get(module, "")
        self._cycle.log("outputs_grad", [name], [gradient])

    def _owner(self, root: nn.Module) -> nn.Module:
        owner = _owners[root]() if root in _owners else None
        if owner is None:
            owner = model_tree.calling_model(root)
            _owners[root] = weakref.ref(owner)
        return owner


def _is_redirected(module: nn.Module) -> bool:
    """Lightning reaches `training_step` through the wrapper's `forward`, which it has replaced."""
    model = model_tree.unwrap(module)
    return "forward" in vars(model) and _replaced_by_lightning(vars(model)["forward"])


def _replaced_by_lightning(forward: Any) -> bool:
    return getattr(forward, "__module__", "").startswith(("lightning", "pytorch_lightning"))

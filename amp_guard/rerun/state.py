"""Puts a dump's state into the script's models, optimizers and scalers as they turn up."""

import contextlib
from collections.abc import Iterable

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from amp_guard.diagnose.names import NameIndex
from amp_guard.evidence.dump_restore import Restorer, StoredStep
from amp_guard.evidence.dump_step import shape_of
from amp_guard.hooks import model_tree
from amp_guard.hooks.live_objects import live
from amp_guard.hooks.optimizers import inner_optimizer, parameters_of
from amp_guard.replay.calls import current_modes
from amp_guard.replay.recording import Recording
from amp_guard.rerun.protection import FILES
from amp_guard.rerun.report import Report
from amp_guard.vocabulary.errors import DumpError
from amp_guard.vocabulary.names import dtype_name


class State:
    """Owns which of them have been given the dump's state since the step began."""

    def __init__(
        self, step: StoredStep, report: Report, given: nn.Module | None, own: Iterable[Optimizer]
    ) -> None:
        self._step, self._report, self._restorer = step, report, Restorer(step)
        self._met: dict[nn.Module, nn.Module] = {}
        """For each module that has been seen, the model that it is a part of."""
        self._filled: dict[Optimizer, int] = {}
        """Those whose parameters were put back before any model ran."""
        self._stepped: set[Optimizer] = set()
        if given is not None:
            self.meet_model(given, trained=True)
        # A loop may use a parameter with no call of a model, such as a learnt temperature.
        shapes = {o: list(map(shape_of, parameters_of([o]))) for o in map(inner_optimizer, own)}
        # Shards wait for their model, whose pairing checks that it is split in the same way.
        is_sharded = any(model.shards for model in step.saved.models)
        for number, saved in enumerate([] if is_sharded else step.saved.optimizers):
            alike = [optimizer for optimizer in shapes if shapes[optimizer] == saved.shapes]
            if len(alike) == 1:
                self._filled[alike[0]] = number
                FILES.note_restored(alike[0])
                self._restorer.put_parameters(alike[0], saved)
        early = [p for model in self._restorer.models for p in model.parameters()]
        self._early = set(map(id, early + parameters_of(self._filled)))
        """The parameters that were put back before the loop had its batch."""
        for scaler in live(GradScaler):
            step.set_scale(scaler)

    @property
    def awaits_optimizer(self) -> bool:
        """Whether one of the dump's has yet to step."""
        return len(self._stepped) < len(self._step.saved.optimizers)

    def meet_model(self, module: nn.Module, *, trained: bool) -> None:
        """Raises `DumpError` if it is being trained in place of one of the dump's."""
        if module in self._met:
            return
        restorer, model = self._restorer, NameIndex(None, [model_tree.unwrap(module)]).models[0]
        known = model in self._met
        self._met |= dict.fromkeys([module, *model_tree.walk(model)], model)
        if known:
            return
        try:
            restorer.pair_model(model, trained)
        except DumpError:
            paired = {number for number, _ in restorer.models.values()}
            saved = enumerate(self._step.saved.models)
            if trained and any(each.trained and number not in paired for number, each in saved):
                raise
            return self._report.doubt(f"the {type(model).__name__} is not one of the dump's models")
        FILES.note_restored(model)
        restorer.put_model(model)

    def compare_call(self, module: nn.Module) -> None:
        """The step's first call of a model."""
        saved, place = self._step.saved, self._restorer.models.get(self._met[module])
        if place is not None and saved.models[place[0]].training != module.training:
            here, there = ("training", "eval") if module.training else ("eval", "training")
            self._report.differ(f"the model is in {here} mode here, and was in {there} mode")
        autocast = next((dtype_name(dtype) for _, dtype in current_modes().autocast), None)
        if autocast != saved.autocast:
            here, there = autocast or "off", saved.autocast or "off"
            self._report.differ(f"autocast is {here} here, and was {there}")

    def check_early_use(self, recording: Recording) -> None:
        """The loop may have used a parameter before the call that showed its model."""
        used = (tensor for call in recording.calls for tensor, _ in call.inputs)
        if any(isinstance(t, nn.Parameter) and id(t) not in self._early for t in used):
            self._report.doubt("the step used a parameter before it could be put back")

    def meet_optimizer(self, optimizer: Optimizer) -> None:
        """It is about to step. It keeps its own settings, as a mend may lie in them."""
        optimizer, restorer = inner_optimizer(optimizer), self._restorer
        if optimizer in self._stepped or not isinstance(optimizer, Optimizer):
            return
        self._stepped.add(optimizer)
        with contextlib.suppress(DumpError):
            restorer.pair_optimizer(optimizer)
        if optimizer not in restorer.optimizers:
            name = type(optimizer).__name__
            return self._report.differ(f"the {name} is not as in the dump, and keeps its own state")
        restorer.put_optimizer(optimizer, settings=False)
        saved = self._step.saved.optimizers[restorer.optimizers[optimizer]]
        has_bare = any(name.startswith("optimizer") for name in saved.parameters)
        if has_bare and optimizer not in self._filled:
            self._report.doubt("parameters that belong to no model could not be put back in time")

    def undo_update(self) -> None:
        """One that came before the dump's: another optimizer's, or after fewer batches."""
        for optimizer, number in self._filled.items():
            self._restorer.put_parameters(optimizer, self._step.saved.optimizers[number])
        for model in self._restorer.models:
            self._restorer.put_model(model)

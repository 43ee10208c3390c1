"""Gathers a failed step's batches, and the state from before it, for its dump."""

import dataclasses
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from amp_guard.diagnose.diagnosis import Diagnosis, FailureKind, StepPhase
from amp_guard.diagnose.failed_step import FailedStep
from amp_guard.diagnose.names import NameIndex
from amp_guard.evidence import dump_step as parts
from amp_guard.evidence.dump_step import SavedBatch, SavedModel, SavedOptimizer, SavedUse, StepDraft
from amp_guard.evidence.dump_values import not_saved_in, pack
from amp_guard.hooks import compat, model_tree, patches, zero
from amp_guard.hooks.live_objects import live
from amp_guard.hooks.optimizers import inner_optimizer, live_optimizers, parameters_of
from amp_guard.replay import inputs
from amp_guard.replay.calls import RecordedCall
from amp_guard.samples.matching import leading_to
from amp_guard.state import RandomState
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.names import dtype_name
from amp_guard.vocabulary.numbers import listed

_OF_GRADIENTS = (FailureKind.GRADIENT, FailureKind.SCALE)


def capture_step(diagnosis: Diagnosis, step: FailedStep) -> StepDraft:
    """Return the draft of the step. It copies no tensor: the dump's writer does, if they fit."""
    draft = _empty_draft(diagnosis, step)
    draft.saved.gaps = _gaps(diagnosis, step)
    with patches.unobserved():
        _add_conditions(draft, diagnosis, step)
        if parts.BATCHES not in draft.saved.omitted:
            try:
                _add_batches(draft, step, diagnosis)
            except inputs.InputsGone as reason:
                draft.saved.omitted[parts.BATCHES] = str(reason)
        _add_optimizers(draft, step, _add_models(draft, step))
    return draft


def _empty_draft(diagnosis: Diagnosis, step: FailedStep) -> StepDraft:
    """Return a draft that only says which parts of the step are gone, and why."""
    config = step.config
    if config.max_dump_mb == 0 and not config.save_state:
        return StepDraft.without_values("max_dump_mb was 0")
    is_late = diagnosis.kind is FailureKind.UPDATE and not step.updated
    if is_late or diagnosis.step != step.number:
        return StepDraft.without_values("the fault was found after its step had ended")
    # With no backward of its own, the step is a second optimizer's on the same gradients.
    follows = diagnosis.kind in _OF_GRADIENTS and not step.backwards
    if step.updated or follows or step.updated_unseen:
        reason = "the update had been made when the fault was found"
    elif config.save_state is False:
        reason = "save_state was false"
    elif zero.partitions_parameters(step.models):
        reason = "DeepSpeed ZeRO-3 keeps the weights outside the model"
    else:
        return StepDraft()
    return StepDraft(parts.SavedStep(omitted={parts.WEIGHTS: reason, parts.OPTIMIZER: reason}))


def _gaps(diagnosis: Diagnosis, step: FailedStep) -> list[str]:
    gaps = []
    if not step.restorable:
        gaps.append("some buffers were saved as the step left them")
    if diagnosis.phase is StepPhase.OPTIMIZER and diagnosis.kind in _OF_GRADIENTS:
        gaps.append("the dump does not hold the gradients that earlier steps left")
    if diagnosis.kind is FailureKind.STATE and diagnosis.module is None:
        gaps.append("the fault was in the loop's own code, which may come after the update")
    return gaps


def _add_conditions(draft: StepDraft, diagnosis: Diagnosis, step: FailedStep) -> None:
    saved, calls = draft.saved, step.recording.models
    saved.backwards = step.backwards
    saved.evaluates = not (step.backwards or (calls and calls[-1].modes.grad)) and (
        diagnosis.kind not in _OF_GRADIENTS
    )
    dtypes = (dtype for call in calls for _, dtype in call.modes.autocast)
    saved.autocast = next(map(dtype_name, dtypes), None)
    saved.compiled = step.is_compiled
    if step.scale is not None:
        saved.loss_scale = step.loss_scale
        for scaler in live(GradScaler):
            if scaler.is_enabled() and compat.loss_scale(scaler) is step.scale:
                saved.growth_tracker = scaler.state_dict()["_growth_tracker"]


def _add_batches(draft: StepDraft, step: FailedStep, diagnosis: Diagnosis) -> None:
    # The incident's epoch may be a trainer's, which counts those before a resume.
    epoch = diagnosis.epoch
    saved, tensors, recording = draft.saved, draft.groups[parts.BATCHES], step.recording
    passes = inputs.passes(recording)
    loaded = step.batches.of_step()
    loaders = list(dict.fromkeys(batch.loader for batch in loaded))
    datasets = {id(each): vars(each).get("dataset") for each in live(DataLoader)} if loaded else {}
    for number, batch in enumerate(loaded):
        name = f"batch {number}"
        at_load = None if batch.random_at_load is batch.random else batch.random_at_load
        saved.batches.append(
            SavedBatch(
                pack(batch.data, name, tensors),
                loaders.index(batch.loader),
                pack(batch.indices, f"indices/{name}", tensors),
                batch.epoch if epoch is None else epoch,
                batch.batch_index,
                _pack_random(batch.random, name, tensors),
                dataset_size(datasets.get(batch.loader)),
                _pack_random(at_load, f"load {number}", tensors),
            )
        )
        if not batch.complete:
            saved.gaps.append(f"a large tensor of {name} had been freed, and is not in the dump")
        if any(
            recording.was_written(t) and id(t) not in recording.saved
            for t in tensors_in(batch.data)
        ):
            saved.gaps.append(f"the loop had changed {name} in place, and it was saved as changed")
    for number, calls in enumerate(passes):
        if loaded:
            first = next((call.random for call in calls if call.is_model and call.modes.grad), None)
            saved.forward_random.append(_pack_random(first, f"forward {number}", tensors))
        elif cut := _batch_of(calls, f"batch {number}", tensors, step, diagnosis):
            saved.batches.append(cut)
    tensors.update({name: inputs.as_given(recording, t) for name, t in tensors.items()})
    if not saved.batches:
        saved.omitted[parts.BATCHES] = "no DataLoader made one, and no call of a model was recorded"
    if kinds := not_saved_in([batch.data for batch in saved.batches]):
        saved.gaps.append(f"the dump's batches lack their objects of type {listed(sorted(kinds))}")


def _pack_random(state: RandomState | None, name: str, tensors: dict[str, Tensor]) -> Any:
    return state and pack(parts.random_values(state), f"random/{name}", tensors)


def _batch_of(
    calls: list[RecordedCall],
    name: str,
    tensors: dict[str, Tensor],
    step: FailedStep,
    diagnosis: Diagnosis,
) -> SavedBatch | None:
    """Return the data that one pass used, for a loop that cuts its own batches."""
    recording, ends = step.recording, calls[-1:]
    if not calls[-1].is_backward:
        last = max(number for number, call in enumerate(calls) if call.is_model)
        ends = step.batches.harmed_calls() or calls[last:]
    calls = leading_to(recording, ends)
    if not (models := [call for call in calls if call.is_model]):
        return None
    uses = inputs.uses_of(recording, calls)
    batch = SavedBatch(pack(inputs.as_batch(uses), name, tensors))
    batch.random = _pack_random(models[0].random, name, tensors)
    if not all(isinstance(call.function, nn.Module) for call in models):
        return batch
    if diagnosis.phase is StepPhase.FORWARD and diagnosis.module is None:
        uses = inputs.uses_of(recording, calls, diagnosis.frame)
    known = {id(tensor): {"tensor": key} for key, tensor in tensors.items()}
    for call, place, tensor in uses:
        if tensor is not None:
            if tensor is step.scale or (tensor.requires_grad and not call.is_model):
                continue
            if id(tensor) not in known:
                known[id(tensor)] = pack(tensor, f"{name}/use {len(batch.uses)}", tensors)
        use = SavedUse.at(call.site, "" if call.is_model else call.name, call.modes.grad)
        batch.uses.append(dataclasses.replace(use, place=place, tensor=known.get(id(tensor))))
    return batch


def _add_models(draft: StepDraft, step: FailedStep) -> dict[int, str]:
    """Add the models, and return the name in the dump of each parameter, by its id."""
    run, names = step.run, {}
    # Those in training first, in the order in which a new run will meet them.
    seen = [*run.models, *step.models, *filter(None, [step.given_model])]
    # Of two copies of one buffer, the earlier wins.
    old = {(id(table), key): values for table, key, values in reversed(step.source.buffers)}
    for number, model in enumerate(NameIndex(None, seen).models):
        modules = model_tree.names_of(model)
        called = [module for module in seen if module in modules]
        trained = any(module in modules for module in run.models)
        saved = SavedModel(type(model).__name__, {}, [], trained, called[0].training)
        saved.called = list(dict.fromkeys(modules[module] for module in called))
        members = [(member, True) for member in parts.parameters_in(model)]
        members += [(member, False) for member in parts.buffers_in(model)]
        for (name, tensor, table, key), is_parameter in members:
            if is_parameter:
                saved.parameters[name] = parts.shape_of(tensor)
                names[id(tensor)] = f"model {number}/{name}"
            if tensor is None or nn.parameter.is_lazy(tensor):
                continue
            if is_parameter:
                group = parts.WEIGHTS if tensor.requires_grad else parts.FROZEN
            else:
                group = parts.BUFFERS
                saved.buffers.append(name)
            if compat.is_dtensor(tensor):
                saved.shards[name] = parts.sharding_of(tensor)
            draft.groups[group][f"model {number}/{name}"] = old.get((id(table), key), tensor)
        draft.saved.models.append(saved)
    return names


def _add_optimizers(draft: StepDraft, step: FailedStep, names: dict[int, str]) -> None:
    tensors = draft.groups[parts.OPTIMIZER]
    for number, optimizer in enumerate(_optimizers(step, names)):
        own: list[Tensor] = parameters_of([optimizer])
        keys = [names.get(id(p), f"optimizer {number}/parameter {n}") for n, p in enumerate(own)]
        saved = SavedOptimizer(type(optimizer).__name__, keys, list(map(parts.shape_of, own)))
        for key, parameter in zip(keys, own, strict=True):
            if id(parameter) not in names:
                draft.groups[parts.WEIGHTS][key] = parameter
            state = optimizer.state.get(parameter, {})
            saved.state.append(pack(state, f"state {number}/{key}", tensors))
        for index, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if _is_setting(key, value)}
            saved.groups.append(pack(settings, f"state {number}/group {index}", tensors))
        if kinds := not_saved_in(saved.state):
            reason = f"it holds objects of type {listed(sorted(kinds))}, which are not data"
            draft.saved.omitted.setdefault(parts.OPTIMIZER, reason)
        draft.saved.optimizers.append(saved)


def _optimizers(step: FailedStep, names: dict[int, str]) -> list[Optimizer]:
    """Return the optimizers, also one that has yet to step, as just after a resume."""
    known = [*step.given_optimizers, *step.run.optimizers]
    found = list(dict.fromkeys(inner_optimizer(o) for o in known if isinstance(o, Optimizer)))
    unclaimed = names.keys() - {id(p) for optimizer in found for p in parameters_of([optimizer])}
    for optimizer in live_optimizers() if unclaimed else ():
        if own := unclaimed.intersection(map(id, parameters_of([optimizer]))):
            found.append(optimizer)
            unclaimed -= own
    return found


def dataset_size(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return None


def _is_setting(key: str, value: Any) -> bool:
    return key not in ("params", "param_names") and not not_saved_in(pack(value, key, {}))

"""Works out whose step this is: its run, its hidden models, its parameters and its ranks."""

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from amp_guard.core.context import Context
from amp_guard.core.registry import record_of, run_of
from amp_guard.core.run_state import RunState
from amp_guard.core.step import Step
from amp_guard.hooks import model_tree, parallel
from amp_guard.hooks.optimizers import live_optimizers, parameters_of
from amp_guard.measure.ranks import Ranks, has_peers
from amp_guard.vocabulary.notices import warn_once


def adopt(owner: nn.Module | Optimizer, context: Context, trained: bool) -> RunState:
    """Models that are trained in one step, or in turn, share a run. Others borrow this one."""
    current, step, blocks = context.run, context.step, context.blocks
    record, model = record_of(owner), owner if isinstance(owner, nn.Module) else None
    own = record.run
    if own is current and (record.trains_in is current or not trained):
        step.add_model(model, trained)
        return current
    # A new optimizer on the last one's gradients, or a new model on its batch, joins its run.
    follows = own is None and (model is None or context.batches.is_still_in_use())
    takes_turns = trained and model is not None and record.trains_in is not None
    settled = step.trained or ((follows or takes_turns) and step.last_update is not None)
    if blocks.model is not None:
        run = run_of(blocks.model)
    elif settled:
        run = own if trained and own is not None and own.serial < current.serial else current
    else:
        run = own or (RunState() if trained and current.has_trained else current)
    if trained and settled:
        # Only this rank may be merging runs, and the others would not meet it again.
        run.groups_met |= current.groups_met | (own or current).groups_met
    if takes_turns and step.last_update and not step.trained and own is not None and own is not run:
        run.count_updates(own.take_steps())
    if trained or (own is None and not run.has_trained):
        record.run = run
    if settled and run is not current:
        for other in filter(current.models.__contains__, step.models):
            record_of(other).run, run.models[other] = run, None
    if trained:
        record.trains_in = run
        run.note_training(model)
    step.add_model(model, trained)
    return run


def hidden_models(own: list[Tensor], step: Step, run: RunState, is_new: bool) -> list[nn.Module]:
    """The optimizer's model may have run inside compiled code, or before the block."""
    if not (own and is_new):
        return list(run.models)
    parameter = own[0]
    if not isinstance(parameter, nn.Parameter) or any(p is parameter for p in step.parameters()):
        return []
    calls = step.recording.calls
    # The search is slow, and a loop may well train a bare tensor, with or without a model.
    users = (call for call in calls if any(given is parameter for given, _ in call.inputs))
    is_bare = any(all(code.co_name != "forward" for code, _ in c.site.stack) for c in users)
    if is_bare or (step.models and not any(call.is_compiled_function for call in calls)):
        return []
    owner = model_tree.owner_of(parameter)
    return [] if owner is None else [owner]


def note_hidden(model: nn.Module, step: Step) -> None:
    """This step's compiled functions have called `model`, and will again."""
    for call in step.recording.calls:
        if call.is_model and isinstance(call.function, FunctionType):
            record_of(call.function).related.add(model)


def models_behind(function: Any) -> list[nn.Module]:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, nn.Module) and model_tree.has_parameters(owner):
        return [owner]
    return list(record_of(function).related) if isinstance(function, FunctionType) else []


def unclaimed(step: Step, run: RunState) -> list[Tensor]:
    """The step's parameters that no optimizer seen so far updates."""
    claimed = set(map(id, parameters_of(run.optimizers)))
    return [parameter for parameter in step.parameters() if id(parameter) not in claimed]


def has_optimizer(run: RunState, step: Step) -> bool:
    """Before a run's first update, one that has yet to step counts too. That search is slow."""
    if run.optimizers or run.history:
        return bool(run.optimizers)
    calls = step.recording.calls
    used = {*map(id, step.parameters()), *(id(t) for call in calls for t, _ in call.inputs)}
    return not used.isdisjoint(map(id, parameters_of(live_optimizers())))


def is_joined(run: RunState, step: Step) -> bool:
    """Return whether other ranks train with this one: by a wrapper, a mesh or by hand."""
    models = [*run.models, *step.models]
    return has_peers() and (
        any(record_of(model).wrappers for model in models)
        or model_tree.needs_all_ranks(models)
        or any("main_grad" in vars(parameter) for parameter in step.parameters())
        or any(parallel.is_collective(call.function) for call in step.recording.calls)
    )


def joined_ranks(
    parameters: list[Tensor], models: Iterable[nn.Module], reduced: dict[int, Any]
) -> Ranks | None:
    """Those that the step has joined for these parameters: by a wrapper, a mesh or by hand.

    `reduced` has the group of each parameter whose gradient the loop has all-reduced. The entries
    of these parameters are taken out.
    """
    ids = set(map(id, parameters))
    groups = parallel.mesh_groups(parameters) + [
        reduced.pop(key) for key in list(reduced) if key in ids
    ]
    wrappers = (reference() for model in models for reference in record_of(model).wrappers)
    flat_share = 0.0
    for wrapper in dict.fromkeys(wrappers):
        if wrapper is None or ids.isdisjoint(map(id, parallel.parameters_in(wrapper))):
            continue
        if parallel.is_under_join(wrapper):
            warn_once(
                "under join(), a collective would deadlock once a rank runs out of data, "
                "so each rank is guarded on its own."
            )
            return None
        groups += parallel.groups_of(wrapper)
        flat_share = flat_share or parallel.flat_share(wrapper)
    return Ranks.of(groups, parameters, flat_share)

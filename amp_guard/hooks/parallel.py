"""Which process groups a model's wrappers and shards join."""

import functools
import math
import sys
from collections.abc import Iterable
from itertools import compress, repeat
from operator import attrgetter
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_guard.hooks.compat import PLAIN_TYPES, first_local, is_sharded
from amp_guard.hooks.model_tree import is_a

_mesh = attrgetter("_spec.mesh")
_FSDP1, _DEEPSPEED = "FullyShardedDataParallel", "DeepSpeedEngine"
PIPELINING, _STAGE = "torch.distributed.pipelining", "_PipelineStageBase"


def joining_wrappers(parts: Iterable[nn.Module | None]) -> list[nn.Module]:
    return [part for part in parts if part is not None and _joins(type(part))]  # type: ignore[arg-type]


def running_stage() -> list[Any]:
    """The pipeline stage that is calling a model, if one is."""
    frame: FrameType | None = sys._getframe(1) if PIPELINING in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "forward_one_chunk":
            return [stage for stage in [first_local(frame)] if is_a(stage, _STAGE)]
        frame = frame.f_back
    return []


def parameters_in(wrapper: Any) -> Iterable[Tensor]:
    return (wrapper.submod if is_a(wrapper, _STAGE) else wrapper).parameters()


def flat_share(wrapper: Any) -> float:
    """Return one over the number of ranks that hold each of FSDP1's shards; 0 for others."""
    if not is_a(wrapper, _FSDP1) or wrapper.sharding_strategy.name == "NO_SHARD":
        return 0.0
    replicas = vars(wrapper).get("_inter_node_pg")
    return 1.0 if replicas is None else 1 / replicas.size()


def reduces_next_backward(wrapper: Any) -> bool:
    """False under DDP's `no_sync()`."""
    return vars(wrapper).get("require_backward_grad_sync", True)


@functools.lru_cache(maxsize=1024)
def _joins(kind: type) -> bool:
    return issubclass(kind, DistributedDataParallel) or any(
        base.__name__ in (_FSDP1, _DEEPSPEED) for base in kind.__mro__
    )


def hooks_of(wrapper: Any) -> list[tuple[Any, Any]]:
    """DDP's communication hooks, each with its state."""
    return list(getattr(wrapper, "__dict__", {}).get("_comm_hooks", ()))


def is_under_join(wrapper: nn.Module) -> bool:
    return bool(getattr(vars(wrapper).get("_join_config"), "enable", False))


def groups_of(wrapper: Any) -> list[Any]:
    if is_a(wrapper, _DEEPSPEED):
        return [None]  # Its step joins the model-parallel ranks as well.
    if is_a(wrapper, _STAGE):
        return [wrapper.group]
    across_nodes = vars(wrapper).get("_inter_node_pg") if is_a(wrapper, _FSDP1) else None
    return [wrapper.process_group, *filter(None, [across_nodes])]


def mesh_groups(parameters: list[Tensor]) -> list[Any]:
    if PLAIN_TYPES.issuperset(map(type, parameters)):
        return []
    sharded = compress(parameters, map(hasattr, parameters, repeat("_local_tensor")))
    meshes = list(map(_mesh, sharded))
    distinct = dict(zip(map(id, meshes), meshes, strict=True)).values()
    return [group for mesh in distinct for group in mesh.get_all_groups()]


def shard_shares(parameters: list[Any], flat: float = 0.0) -> dict[int, float]:
    """Return, by the id of each shard, one over the number of ranks that hold it.

    `flat` is that share for the plain tensors into which FSDP1 shards.
    """
    if not flat and PLAIN_TYPES.issuperset(map(type, parameters)):
        return {}
    shares = {}
    for parameter in parameters:
        if is_sharded(parameter):
            sizes = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
            shares[id(parameter)] = 1 / math.prod(n for place, n in sizes if place.is_replicate())
        elif flat and getattr(parameter, "_fsdp_flattened", False):
            shares[id(parameter)] = flat
    return shares


def is_collective(function: object) -> bool:
    return getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"

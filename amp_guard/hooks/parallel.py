"""Which process groups a model's wrappers and shards join."""

import functools
import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp_guard.hooks.compat import PLAIN_TYPES, is_sharded
from amp_guard.hooks.model_tree import is_a

_FSDP1 = "FullyShardedDataParallel"


def joining_wrappers(parts: Iterable[nn.Module | None]) -> list[nn.Module]:
    return [part for part in parts if part is not None and _joins(type(part))]  # type: ignore[arg-type]


def reduces_next_backward(wrapper: nn.Module) -> bool:
    """False under DDP's `no_sync()`."""
    return vars(wrapper).get("require_backward_grad_sync", True)


@functools.lru_cache(maxsize=1024)
def _joins(kind: type) -> bool:
    return issubclass(kind, DistributedDataParallel) or kind.__name__ == _FSDP1


def is_under_join(wrapper: nn.Module) -> bool:
    return bool(getattr(vars(wrapper).get("_join_config"), "enable", False))


def groups_of(wrapper: Any) -> list[Any]:
    across_nodes = vars(wrapper).get("_inter_node_pg") if is_a(wrapper, _FSDP1) else None
    return [wrapper.process_group, *filter(None, [across_nodes])]


def mesh_groups(parameters: list[Tensor]) -> list[Any]:
    if PLAIN_TYPES.issuperset(map(type, parameters)):
        return []
    sharded: Iterable[Any] = filter(is_sharded, parameters)
    meshes = {id(parameter.device_mesh): parameter.device_mesh for parameter in sharded}
    return [group for mesh in meshes.values() for group in mesh.get_all_groups()]


def shard_share(parameter: Any) -> float:
    """One over the number of ranks that hold this part of a DTensor; 0 for a whole tensor."""
    if not is_sharded(parameter):
        return 0.0
    sizes = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return 1 / math.prod(size for placement, size in sizes if placement.is_replicate())

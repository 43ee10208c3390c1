"""The private torch APIs that the guard uses.

Where one is missing, its stand-in gives up the one feature that needs it and says so.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from inspect import CO_OPTIMIZED
from itertools import repeat
from operator import attrgetter, mul
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from amp_guard.hooks.hiding import hide_from_dynamo, no_torch_function
from amp_guard.hooks.private import optional, required
from amp_guard.vocabulary.notices import warn_once

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = required("utils._python_dispatch:TorchDispatchMode")

__all__ = ["TorchDispatchMode", "hide_from_dynamo", "no_torch_function"]

StorageKey = weakref.ref
PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})


_BACKWARD_LINES = "a backward fault is not traced to its forward line"
current_node = optional("_C._current_autograd_node", _BACKWARD_LINES)
next_sequence_nr = optional("_C._autograd._get_sequence_nr", _BACKWARD_LINES, 0)
any_autocast = optional("_C._is_any_autocast_enabled", "recording a step is slower", True)
in_functorch = optional("_C._are_functorch_transforms_active", "torch.func is not noticed", False)
forward_grad_enabled = optional(
    "_C._is_fwd_grad_enabled", "a custom autograd function in loss code is not replayed", True
)
is_jit_tracing = optional("_C._is_tracing", "torch.jit.trace is not noticed", False)


def is_capturing() -> bool:
    """Whether a CUDA graph, torch.func, the JIT or export is taking this code in."""
    return (
        in_functorch()
        or is_jit_tracing()
        or _compiler.get("_is_compiling_flag", False)
        or (_cuda.get("_initialized", False) and torch.cuda.is_current_stream_capturing())
    )


_compiler, _cuda = vars(torch.compiler), vars(torch.cuda)
dispatch_depth = optional("_C._len_torch_dispatch_stack", "other dispatch modes go unnoticed", 0)

_REPLAY = "loss code is not recorded for replay"
function_depth = optional("_C._len_torch_function_stack", _REPLAY, 0)
pop_function_mode = optional("_C._pop_torch_function_stack", _REPLAY)
push_function_mode = optional("_C._push_on_torch_function_stack", _REPLAY)


script_as_builtin = optional(
    "jit._builtins._register_builtin", "a call of backward is not scripted"
)


def profiler_ops() -> dict[int, Callable[..., Any]]:
    """Return the C function of each op that `record_function` calls, by the op's id."""
    enter = getattr(torch.ops.profiler, "_record_function_enter_new", None)
    leave = getattr(torch.ops.profiler, "_record_function_exit", None)
    ops = filter(None, (enter, getattr(leave, "_RecordFunction", None)))
    return {id(op): getattr(op, "_op", op) for op in ops}


def in_autocast_region() -> bool:
    """Return whether an autocast context is open, even a disabled one."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def sequence_nr(node: Any) -> int | None:
    get = getattr(node, "_sequence_nr", None)
    return get() if get else None


def insert_function_mode(mode: object, above: int) -> None:
    """Put `mode` on the stack with `above` other modes over it."""
    lifted = [pop_function_mode() for _ in range(min(above, function_depth()))]
    for item in (mode, *reversed(lifted)):
        push_function_mode(item)


def remove_function_mode(mode: object) -> int | None:
    """Take `mode` out wherever it is, and return how many modes were over it."""
    if not function_depth():
        return None
    top = pop_function_mode()
    if top is mode:
        return 0
    above = remove_function_mode(mode)
    push_function_mode(top)
    return None if above is None else above + 1


_stance = contextlib.ExitStack()
_eager_lock = threading.Lock()
_eager_users = 0


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Compiled code runs eagerly inside. Without this a dispatch mode leaves it eager for good."""
    global _eager_users
    # The stance is the process's, and threads need not leave in the order that they came.
    with _eager_lock:
        if not _eager_users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_users += 1
    try:
        yield
    finally:
        with _eager_lock:
            _eager_users -= 1
            if not _eager_users:
                _stance.close()


COMPILED_FRAME = "compile_wrapper"


def compiled_call(frame: FrameType) -> tuple[Any, Any, Any] | None:
    """The user's function and its arguments, if this `COMPILED_FRAME` is about to run it."""
    names = dict(frame.f_locals)
    # The switch is also thrown on the way out of a call that was made before we came.
    if not {"fn", "args", "kwargs"} <= names.keys() or "cleanup" in names or "result" in names:
        return None
    return names["fn"], names["args"], names["kwargs"]


def compiled_result(frame: FrameType) -> tuple[Any, bool]:
    """What that function returned, and whether it did. Older versions of torch do not say."""
    names = frame.f_locals
    silent = "result" not in frame.f_code.co_varnames and sys.exception() is None
    return names.get("result"), silent or "result" in names


_optimizers = vars(sys.modules["torch.optim.optimizer"])


def global_module_hooks() -> list[dict[Any, Any]]:
    """Return the tables of the hooks on every module: before and after forward, then backward."""
    modules = vars(sys.modules["torch.nn.modules.module"])
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [modules.get(f"_global_{kind}_hooks", {}) for kind in kinds]


def global_hooks() -> list[dict[Any, Any]]:
    """Those before and after an optimizer's step, and those for a new child and a new buffer.

    The public way to register takes a new key each time, which would recompile compiled code.
    """
    modules = vars(sys.modules["torch.nn.modules.module"])
    no_steps = "only GradScaler steps are checked"
    no_additions = "a buffer that is added in mid-run is noticed late"
    tables = []
    for namespace, name, loss in (
        (_optimizers, "_global_optimizer_pre_hooks", no_steps),
        (_optimizers, "_global_optimizer_post_hooks", no_steps),
        (modules, "_global_module_registration_hooks", no_additions),
        (modules, "_global_buffer_registration_hooks", no_additions),
    ):
        if name not in namespace:
            warn_once(f"torch {torch.__version__} has no {name}, so {loss}.")
        tables.append(namespace.get(name, {}))
    return tables


def has_step_hooks(optimizer: object) -> bool:
    """Return whether its `step` runs any hook but the guard's own two."""
    own = vars(optimizer)
    return bool(
        own.get("_optimizer_step_pre_hooks")
        or own.get("_optimizer_step_post_hooks")
        or len(_optimizers.get("_global_optimizer_pre_hooks", ())) > 1
        or len(_optimizers.get("_global_optimizer_post_hooks", ())) > 1
    )


def body_of(module: Any, name: str) -> tuple[Any, str]:
    """Where to patch a decorated function so that `from torch... import name` is covered too."""
    function = getattr(module, name)
    for cell in function.__closure__ or ():
        if cell.cell_contents is getattr(function, "__wrapped__", cell):
            return cell, "cell_contents"
    return module, name


class TensorRef(weakref.ref[torch.Tensor]):
    """The only kind of weak reference that the guard may hold to a user's tensor.

    One to a parameter or a buffer must not outlive the guard: `lasting_refs.py` has one that can.
    """

    __slots__ = ()


class WeakrefWithoutOurs:
    """Stands in for the `weakref` module in `swap_tensors`, which refuses a tensor that has one.

    `Module.to` and `to_empty` swap the parameters of an FSDP2 model.
    """

    def getweakrefs(self, tensor: object) -> list[Any]:
        return [each for each in weakref.getweakrefs(tensor) if type(each) is not TensorRef]

    def __getattr__(self, name: str) -> Any:
        return getattr(weakref, name)


def loader_iterators() -> list[type]:
    """The class whose `__next__` makes a DataLoader's batches. Without it, those are recorded."""
    found = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)
    return [found] if found else []


def loss_scale(scaler: Any) -> torch.Tensor | None:
    """The scale, without the sync of `get_scale()`."""
    if not hasattr(scaler, "_scale"):
        return torch.tensor(scaler.get_scale())
    return scaler._scale


def found_inf(scaler: Any, optimizer: object) -> list[torch.Tensor] | None:
    """What `unscale_` found for this optimizer; None if it has not been called."""
    state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer))
    if not state or state["stage"].name != "UNSCALED":
        return None
    return list(state["found_inf_per_device"].values())


def has_unscaled(scaler: Any) -> bool:
    """Whether it has unscaled some optimizer's gradients since its last `update`."""
    return bool(getattr(scaler, "_per_optimizer_states", None))


def version(tensor: torch.Tensor) -> int:
    """Counts in-place writes. Inference tensors, BatchNorm and fused optimizers keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(strict_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


strict_version = attrgetter("_version")
"""`version` with no Python call. It raises RuntimeError for an inference tensor."""


def revive(reference: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
    """The tensor, safe to keep. In older torch, one that only C++ holds could die in our hands."""
    tensor = reference()
    if tensor is not None and hasattr(tensor, "_fix_weakref"):
        with no_torch_function():
            tensor._fix_weakref()
    return tensor


def is_custom_node(node: object) -> bool:
    """Whether an autograd node is that of a `torch.autograd.Function`."""
    return hasattr(node, "_forward_cls")


def base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_packed(tensor: torch.Tensor) -> bool:
    """bitsandbytes can keep 4-bit weights in a floating-point tensor, for FSDP to shard."""
    return any(getattr(t, "quant_state", None) is not None for t in (tensor, base(tensor)))


def is_dtensor(tensor: object) -> bool:
    # There can be no DTensor before its module, which is slow to import, has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_parts(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`local` of each, with no Python call for each."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def storage_key(tensor: torch.Tensor) -> StorageKey | None:
    """A key that views share, that holds no memory, and that no later storage can take over."""
    try:
        # The ops that are traced run on the tensor inside a wrapper, such as a DTensor's shard.
        while hasattr(tensor, "__tensor_flatten__"):
            tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if tensor.layout is torch.sparse_coo:
            tensor = tensor._values()
        elif tensor.layout is not torch.strided:
            tensor = tensor.values()
        key = weakref.ref(tensor.untyped_storage())
    except (AttributeError, LookupError, RuntimeError, TypeError):
        return None
    # A weak reference keeps its hash after death only if it was hashed while alive.
    hash(key)
    return key


def member(table: Any, name: str) -> Any:
    """A module's buffer or parameter, or None. TorchScript's tables have no `get`."""
    return table[name] if name in table else None  # noqa: SIM401


def has_memory(tensor: torch.Tensor) -> bool:
    """False where a sharding library has freed or shrunk the storage of a strided tensor."""
    strides = tensor.stride()
    span = sum(map(mul, tensor.shape, strides)) - sum(strides)
    needed = (tensor.storage_offset() + span + 1) * tensor.itemsize
    return tensor.numel() == 0 or tensor.untyped_storage().nbytes() >= needed


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((getattr(tensor, "_backward_hooks", None) or {}).values())


def has_gradient_hook(tensor: torch.Tensor) -> bool:
    return bool(gradient_hooks(tensor) or getattr(tensor, "_post_accumulate_grad_hooks", None))


def flatten(tensors: list[torch.Tensor]) -> torch.Tensor:
    """All their values in one vector, with one torch call however many there are."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def copy_each(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def coo_parts(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they are stored. The public methods insist on coalescing."""
    return sparse._indices(), sparse._values()


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Double backward makes these. They have no memory, and some ops crash on them."""
    return tensor._is_zerotensor()


def schema(op: Any) -> Any:
    """None for a higher-order op such as `torch.cond`."""
    return getattr(op, "_schema", None)


def run_as_without_mode(op: Any, args: Any, kwargs: Any) -> Any:
    """In inference mode a composite op reaches a dispatch mode whole, with view tracking off.

    `weight.t()` inside it would not require grad, and `matmul` picks its kernel by that.
    """
    keys = torch._C.DispatchKey
    has_kernel = getattr(op, "has_kernel_for_dispatch_key", None)
    if has_kernel is None or not has_kernel(keys.CompositeImplicitAutograd):
        return op(*args, **kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False):
        return op(*args, **kwargs)


def first_local(frame: FrameType) -> Any:
    """The frame's first argument, such as `self`."""
    return locals_of(frame).get(frame.f_code.co_varnames[0])


def locals_of(frame: FrameType) -> dict[str, Any]:
    code, names = frame.f_code, frame.f_locals
    copy = dict(names)
    # Before Python 3.13 this is a snapshot that the frame keeps, which would keep deleted locals
    # alive. More than three references mean that the function itself has called `locals()`.
    if type(names) is dict and sys.getrefcount(names) <= 3 and code.co_flags & CO_OPTIMIZED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            names.pop(name, None)
    return copy


def frame_of_thread(ident: int) -> FrameType | None:
    return sys._current_frames().get(ident)


def is_on_stack(wanted: FrameType) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not wanted:
        frame = frame.f_back
    return frame is not None


_world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _is_initialized() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


has_process_group: Callable[[], object] = (
    functools.partial(getattr, _world, "_default_pg")
    if hasattr(_world, "_default_pg")
    else _is_initialized
)
"""Its result is true if there is one. Every step asks, so it makes no Python call if it can."""


def rank_in(group: Any) -> int:
    """This rank's number in a process group as the dispatcher passes it."""
    return torch.distributed.ProcessGroup.unbox(group).rank()


def default_store() -> Any:
    from torch.distributed import distributed_c10d

    get = getattr(distributed_c10d, "_get_default_store", None)
    if get is None:
        warn_once("this torch hides its store, so a guard on some ranks only is not noticed.")
    return get() if get else None

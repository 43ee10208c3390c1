"""Which calls a dump may ask for. A dump is untrusted, so everything not listed is refused."""

from typing import Any

import torch
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.trace import equivalents
from amp_guard.trace.calls import op_of
from amp_guard.trace.nested import map_tensors, tensors_in
from amp_guard.vocabulary.names import bare_op
from amp_guard.vocabulary.records import OpCall

MAX_ELEMENTS = 2**28
"""Of a replayed op's inputs, and of its outputs: 2 GiB each in float64."""
MAX_STEPS = 2**16
"""Of a recurrent op, over all its layers and directions. Each step is a turn of a Python loop."""

_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min
    clone copy copysign cos cosh digamma div elu erf erfc erfinv exp exp2 expm1 floor floor_divide
    fmod frac gelu glu hardsigmoid hardswish hardtanh hypot i0 ldexp leaky_relu lerp lgamma log
    log10 log1p log2 log_sigmoid_forward logaddexp logaddexp2 logit masked_fill maximum minimum mish
    mul nan_to_num native_dropout neg pow reciprocal relu remainder round rsqrt rsub sgn sigmoid
    sign silu sin sinh softplus special_entr special_log_ndtr special_ndtri special_xlog1py sqrt
    square sub tan tanh threshold to to_copy trunc type_as where xlogy
"""
_REDUCTIONS = """
    amax amin cumprod cumsum linalg_vector_norm log_softmax logcumsumexp logsumexp max mean min
    nansum norm prod safe_softmax softmax std std_mean sum var var_mean
"""
_PRODUCTS = """
    addbmm addmm addmv addr baddbmm bmm cdist_forward conv1d conv2d conv3d convolution dot
    euclidean_dist linear matmul mm mv
"""
_LAYERS = """
    adaptive_avg_pool2d avg_pool2d batch_norm cat embedding fused_adagrad fused_adam fused_adamw
    fused_sgd gather group_norm index index_add index_put index_select layer_norm native_batch_norm
    native_group_norm native_layer_norm rms_norm scatter_add stack
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss ctc_loss huber_loss
    mse_loss nll_loss2d_forward nll_loss_forward smooth_l1_loss
"""
# Not those that write through saved indices without checking them, such as max pooling's.
_DERIVATIVES = """
    binary_cross_entropy_backward convolution_backward elu_backward embedding_dense_backward
    gelu_backward hardtanh_backward huber_loss_backward leaky_relu_backward
    log_softmax_backward_data logit_backward mse_loss_backward native_batch_norm_backward
    native_dropout_backward native_group_norm_backward native_layer_norm_backward nll_loss_backward
    sigmoid_backward silu_backward smooth_l1_loss_backward softmax_backward_data softplus_backward
    tanh_backward threshold_backward
"""
ALLOWED = frozenset(
    f"{_ELEMENTWISE} {_REDUCTIONS} {_PRODUCTS} {_LAYERS} {_LOSSES} {_DERIVATIVES}".split()
).union(equivalents.BY_NAME)
_CPU_KERNELS = (
    torch.DispatchKey.CPU,
    torch.DispatchKey.CompositeImplicitAutograd,
    torch.DispatchKey.CompositeExplicitAutograd,
    torch.DispatchKey.CompositeExplicitAutogradNonFunctional,
)
_FUSED_OPTIMIZERS = ("fused_adagrad", "fused_adam", "fused_adamw", "fused_sgd")


class Refused(ValueError):
    """The call will not be run. The message says why."""


def allowed_op(call: OpCall) -> Any:
    """Return the op that a call names, if it is on the list: `_foreach_div_` counts as `div`."""
    refusal = f"{call.overload!r:.100} is not one of the numeric aten ops that replay runs"
    parts = call.overload.split(".")
    is_listed = len(parts) == 3 and parts[0] == "aten" and bare_op(parts[1]) in ALLOWED
    try:
        op = op_of(call)
    except ValueError as error:
        raise Refused(str(error) if is_listed else refusal) from None
    if equivalents.of(op) is None and not any(map(op.has_kernel_for_dispatch_key, _CPU_KERNELS)):
        raise Refused(f"{call.overload} has no CPU kernel, and replay has no equivalent of it")
    if not is_listed:
        raise Refused(refusal)
    return op


def run_checked(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op or its equivalent, if that stays within its tensors and `MAX_ELEMENTS`."""
    if equivalents.of(op) is None:
        _check(op, args, kwargs)
        return op(*args, **kwargs)
    if "batch_sizes" in (given := _by_name(op, args, kwargs)):
        steps = len(given["batch_sizes"]) or given["input"].shape[bool(given["batch_first"])]
        if (steps := steps * (len(given["weight"]) // given["weight_stride0"])) > MAX_STEPS:
            raise Refused(f"the op has {steps:,} steps in all; the limit is {MAX_STEPS:,}")
        require_small("states", steps * given["hx"].shape[1:].numel())
    with _CheckEachOp():
        return equivalents.run(op, args, kwargs)


class _CheckEachOp(compat.TorchDispatchMode):
    """Checks the ops inside an equivalent, whose values may be far larger than its results."""

    def __init__(self) -> None:
        super().__init__()
        self._passed: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A recurrent op repeats the same few calls, and meta kernels are slow.
        call = repr((op, map_tensors(lambda tensor: tensor.shape, (args, kwargs))))
        if not op.is_view and call not in self._passed:
            _check(op, list(args), kwargs)
            self._passed.add(call)
        return op(*args, **kwargs)


def _check(op: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    name = bare_op(str(op).split(".")[1])
    _check_sizes(name, _by_name(op, args, kwargs))
    if name != "ctc_loss":  # it has no meta kernel
        # Shapes alone tell how large the result is, before any memory is asked for.
        args, kwargs = map_tensors(_on_meta, (args, kwargs), (Tensor, torch.device))
        shapes = op(*args, **kwargs)
        require_small("outputs", sum(tensor.numel() for tensor in tensors_in(shapes)))


def _by_name(op: Any, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((a.name for a in compat.schema(op).arguments), args, strict=False)) | kwargs


def require_small(what: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise Refused(f"the op's {what} have {elements:,} elements; the limit is {MAX_ELEMENTS:,}")


def _on_meta(value: Tensor | torch.device) -> Tensor | torch.device:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta")


def _check_sizes(name: str, given: dict[str, Any]) -> None:
    """These kernels trust their callers, and would run past a tensor of the wrong size."""
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    fits = True
    if "batch_norm" in name:
        whole = tensors.pop("input")
        is_training = given.get("train", given.get("training"))
        if not is_training:
            # Nothing was saved for backward, which reads the running statistics.
            tensors = {k: t for k, t in tensors.items() if t.numel() or not k.startswith("save_")}
        saved = {"save_mean", "save_invstd"} if "backward" in name else set()
        fits = (
            tensors.pop("grad_out", whole).shape == whole.shape
            and (saved if is_training else {"running_mean", "running_var"}) <= tensors.keys()
            and all(tensor.numel() == whole.shape[1] for tensor in tensors.values())
        )
    elif name == "native_layer_norm_backward":
        whole = tensors["input"]
        rows = whole.shape[: whole.dim() - len(given["normalized_shape"])].numel()
        fits = tensors["grad_out"].shape == whole.shape and all(
            tensors[key].numel() == rows for key in ("mean", "rstd")
        )
    elif name in _FUSED_OPTIMIZERS:
        lists = [v for key, v in given.items() if isinstance(v, list) and key != "state_steps"]
        fits = len({tuple(t.shape for t in tensors_in(group)) for group in lists if group}) == 1
    elif name == "ctc_loss":
        scores, targets = tensors["log_probs"], tensors["targets"]
        longest = int(torch.as_tensor(given["target_lengths"]).max())
        require_small("outputs", scores.shape[:-1].numel() * (2 * longest + 1))
        fits = bool(((targets >= 0) & (targets < scores.shape[-1])).all())
    if not fits:
        raise Refused("the op's saved arguments do not fit one another")

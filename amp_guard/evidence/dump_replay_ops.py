"""Which calls a dump may ask for. A dump is untrusted, so everything not listed is refused."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp_guard.hooks import compat
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.names import bare_op

MAX_ELEMENTS = 2**28
"""Of a replayed op's inputs, and of its outputs: 2 GiB each in float64."""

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
_ATTENTION = """
    scaled_dot_product_attention scaled_dot_product_cudnn_attention
    scaled_dot_product_efficient_attention scaled_dot_product_flash_attention
    scaled_dot_product_flash_attention_for_cpu
"""
ALLOWED = frozenset(
    f"""{_ELEMENTWISE} {_REDUCTIONS} {_PRODUCTS} {_LAYERS} {_LOSSES} {_DERIVATIVES} {_ATTENTION}
    cudnn_batch_norm""".split()
)

Call = tuple[Callable[..., Any], list[Any], dict[str, Any]]


class Refused(ValueError):
    """The call will not be run. The message says why."""


def arithmetic(overload: str) -> str:
    """`aten._foreach_div_.List` is `div`. Refuses what is not on the list."""
    parts = overload.split(".")
    if len(parts) != 3 or parts[0] != "aten" or (name := bare_op(parts[1])) not in ALLOWED:
        raise Refused(f"{overload!r:.100} is not one of the numeric aten ops that replay runs")
    return name


def prepare(name: str, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Call:
    """A call that runs on a CPU and is known to stay within its tensors and `MAX_ELEMENTS`."""
    given = dict(zip((a.name for a in compat.schema(op).arguments), args, strict=False)) | kwargs
    _check_sizes(name, given)
    if name == "ctc_loss":  # it has no meta kernel
        return op, args, kwargs
    if name in _ATTENTION.split():
        op, args, kwargs = _attention(given)
    elif name == "cudnn_batch_norm":
        op = torch.ops.aten.native_batch_norm.default
    # Shapes alone tell how large the result is, before any memory is asked for.
    shapes = op(*_on_meta(args), **_on_meta(kwargs))
    require_small("outputs", sum(tensor.numel() for tensor in tensors_in(shapes)))
    return op, args, kwargs


def require_small(what: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise Refused(f"the op's {what} have {elements:,} elements; the limit is {MAX_ELEMENTS:,}")


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, list):
        return [_on_meta(item) for item in value]
    if isinstance(value, dict):
        return {key: _on_meta(item) for key, item in value.items()}
    return torch.device("meta") if isinstance(value, torch.device) else value


def _attention(given: dict[str, Any]) -> Call:
    """The GPU's fused kernels have no CPU version, so all go through the public function."""
    query, key = given["query"], given["key"]
    require_small("attention scores", query.shape[:-1].numel() * key.shape[-2])
    options = {
        "attn_mask": given.get("attn_mask", given.get("attn_bias")),
        "is_causal": given.get("is_causal", False),
        "scale": given.get("scale"),
        "enable_gqa": query.dim() == 4 and query.shape[1] != key.shape[1],
    }
    return F.scaled_dot_product_attention, [query, key, given["value"]], options


def _check_sizes(name: str, given: dict[str, Any]) -> None:
    """These kernels trust their callers, and would run past a tensor of the wrong size."""
    tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
    fits = True
    if "batch_norm" in name:
        whole = tensors.pop("input")
        fits = tensors.pop("grad_out", whole).shape == whole.shape and all(
            tensor.numel() == whole.shape[1] for tensor in tensors.values()
        )
    elif name == "native_layer_norm_backward":
        whole = tensors["input"]
        rows = whole.shape[: whole.dim() - len(given["normalized_shape"])].numel()
        fits = tensors["grad_out"].shape == whole.shape and all(
            tensors[key].numel() == rows for key in ("mean", "rstd")
        )
    elif name.startswith("fused_"):
        lists = [v for key, v in given.items() if isinstance(v, list) and key != "state_steps"]
        fits = len({tuple(t.shape for t in tensors_in(group)) for group in lists if group}) == 1
    elif name == "ctc_loss":
        scores, targets = tensors["log_probs"], tensors["targets"]
        longest = int(torch.as_tensor(given["target_lengths"]).max())
        require_small("outputs", scores.shape[:-1].numel() * (2 * longest + 1))
        fits = bool(((targets >= 0) & (targets < scores.shape[-1])).all())
    if not fits:
        raise Refused("the op's saved arguments do not fit one another")

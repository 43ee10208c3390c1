"""Attention and its gradients. Dropout is drawn as torch's math backend draws it.

The kernels differ in their names for the mask and the gradient, so each has two parameters here.
With `is_flash`, a causal mask lines the last query up with the last key.
"""

import math

import torch
from torch import Tensor


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    is_flash: bool = False,
) -> Tensor:
    mask = attn_bias if attn_mask is None else attn_mask
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    key, value = _with_all_heads(query, key, value)
    weights = _weights(query @ key.mT * scale, mask, is_causal, is_flash)
    return (weights * _kept(weights, dropout_p)) @ value


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grad_out: Tensor | None = None,
    grad_out_: Tensor | None = None,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    grad_input_mask: list[bool] | None = None,
    is_flash: bool = False,
) -> tuple[Tensor | None, ...]:
    """Return three gradients, and the bias's as well for a kernel with a `grad_input_mask`."""
    grad = grad_out_ if grad_out is None else grad_out
    assert grad is not None
    mask = attn_bias if attn_mask is None else attn_mask
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    keys, values = _with_all_heads(query, key, value)
    weights = _weights(query @ keys.mT * scale, mask, is_causal, is_flash)
    kept = _kept(weights, dropout_p)
    of_weights = grad @ values.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    shared = [of_scores.mT @ query * scale, (weights * kept).mT @ grad]
    if keys is not key:
        shared = [each.unflatten(-3, (key.shape[-3], -1)).sum(-3) for each in shared]
    gradients = of_scores @ keys * scale, *shared
    if grad_input_mask is None:
        return gradients
    if attn_bias is None or not grad_input_mask[3]:
        return *gradients, None
    return *gradients, of_scores.sum_to_size(attn_bias.shape)


def _with_all_heads(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return the key and the value with as many heads as the query."""
    if min(query.dim(), key.dim()) > 2 and query.shape[-3] > key.shape[-3]:
        return [t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value)]
    return [key, value]


def _weights(scores: Tensor, mask: Tensor | None, is_causal: bool, is_flash: bool) -> Tensor:
    if is_causal:
        queries, keys = scores.shape[-2:]
        diagonal = keys - queries if is_flash else 0
        visible = scores.new_ones(queries, keys, dtype=torch.bool).tril(diagonal)
        scores = scores.masked_fill(~visible, -math.inf)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def _kept(weights: Tensor, dropout_p: float) -> Tensor | float:
    """Return dropout's factor for each weight."""
    if not dropout_p:
        return 1.0
    return torch.dropout(weights.new_ones(weights.shape, dtype=torch.float32), dropout_p, True)

"""Reads the largest attention logit of each module while a forward pass runs."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from amp_guard import measure
from amp_guard.core.listener import ForwardMode
from amp_guard.core.view import StepView
from amp_guard.hooks import call_sites, compat, model_tree
from amp_guard.trace.nested import tensors_in
from amp_guard.vocabulary.notices import own_failure, warn_once

# Fused attention never holds all its logits, so only some of them are computed.
_MOST_QUERIES = 256
_MOST_LOGITS = 2**24

_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "einsum"})
_NORMALISERS = frozenset({"softmax", "special_softmax", "_masked_softmax", "amax", "max"})
_FUSED = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
_READ = _PRODUCTS | _NORMALISERS | _FUSED
_SDPA_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


class LogitPeaks(ForwardMode):
    """Keeps each module's peak on its device, and changes no result.

    In hand-written attention the logits are a batched product that goes into a softmax, or into
    the maximum with which a hand-written softmax begins. A router's or a classifier's are neither.
    It is a function mode, because under a dispatch mode some ops, such as `svdvals`, round
    differently.
    """

    def __init__(self) -> None:
        super().__init__()
        self._peaks: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()
        self._product: tuple[list[ref[nn.Module]], int] = [], 0
        """The modules that were running at the last batched product, and its size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if not is_dynamo_compiling() and getattr(func, "__name__", None) in _READ:
            try:
                if not compat.is_capturing():
                    with measure.hidden():
                        self._read(func, args, kwargs, result)
            except Exception as error:
                own_failure("attention logits could not be read", error)
        return result

    def note_unseen(self, place: str) -> None:
        warn_once(f"attention logits are not read inside {place}, so their growth is not noticed.")

    def by_name(self, view: StepView) -> dict[str, Tensor]:
        """Return the peaks of the step's modules, with 0 for a negative or non-finite one."""
        parts = (part for model in view.models for part in model_tree.walk(model))
        if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
            self.note_unseen("TorchScript")
        names = view.names().modules if self._peaks else {}
        with measure.hidden():
            return {
                names[module]: peak.nan_to_num(0, 0, 0).clamp(min=0)
                for module, peak in self._peaks.items()
                if module in names
            }

    def _read(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        name, tensors = func.__name__, tensors_in((args, kwargs))
        if any(each.is_nested or each.is_sparse or not each.numel() for each in tensors):
            return
        if name in _PRODUCTS:
            if sum(each.dim() >= 3 for each in tensors) >= 2:
                self._product = call_sites.here().modules, result.numel()
        elif name in _NORMALISERS:
            modules, size = self._product
            if len(args) + len(kwargs) > 1 and tensors[0].dim() >= 3 and tensors[0].numel() == size:
                self._product = [], 0
                # Not the largest magnitude, which would be that of the mask.
                self._keep(modules, compat.local(tensors[0]).max())
        elif name == "scaled_dot_product_attention":
            given = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            self._keep(call_sites.here().modules, _fused_peak(**given))
        else:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            query, key = _projected(given)
            peak = _fused_peak(query, key, given.get("is_causal", False))
            self._keep(call_sites.here().modules, peak)

    def _keep(self, running: list[ref[nn.Module]], peak: Tensor) -> None:
        if running and (module := running[0]()) is not None:
            self._peaks[module] = torch.maximum(peak.float(), self._peaks.get(module, peak))


def _projected(given: Mapping[str, Any]) -> list[Tensor]:
    """Return the queries and keys that `multi_head_attention_forward` makes of its arguments."""
    if given.get("use_separate_proj_weight"):
        weights = given["q_proj_weight"], given["k_proj_weight"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = (None, None) if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    projected = []
    for name, weight, bias in zip(("query", "key"), weights, biases, strict=False):
        rows = F.linear(given[name].to(weight.dtype), weight, bias)
        projected.append(rows.unflatten(-1, (given["num_heads"], -1)).movedim(0, -2))
    return projected


def _fused_peak(
    query: Tensor, key: Tensor, is_causal: bool = False, scale: float | None = None, **_: Any
) -> Tensor:
    """Return the largest logit of evenly spaced queries in the first rows. No mask is added."""
    query, key = _four_dimensional(query), _four_dimensional(key)
    heads, length, width = query.shape[1:]
    places = torch.arange(length - 1, -1, -math.ceil(length / _MOST_QUERIES), device=query.device)
    rows = max(_MOST_LOGITS // (heads * len(places) * key.shape[2]), 1)
    key = key[:rows].repeat_interleave(max(heads // key.shape[1], 1), 1)
    logits = query[:rows, :, places].float() @ key.float().mT
    if is_causal:
        later = torch.arange(key.shape[2], device=query.device) > places[:, None]
        logits.masked_fill_(later, -math.inf)
    return logits.max() * (scale or width**-0.5)


def _four_dimensional(tensor: Tensor) -> Tensor:
    tensor = compat.local(tensor)
    while tensor.dim() < 4:
        tensor = tensor.unsqueeze(-3)
    return tensor.flatten(0, -4)

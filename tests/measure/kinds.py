"""Unusual tensors, each made from a 4 x 6 matrix, with a plain tensor of the same values."""

import torch
from torch.utils._pytree import tree_map_only

from amp_guard import measure


class Tagged(torch.Tensor):
    """A subclass with storage of its own."""


class Opaque(torch.Tensor):
    """A wrapper that does not say where its values are."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda t: t.inner, args), **(kwargs or {}))

    def __repr__(self):
        return type(self).__name__


class Flattenable(Opaque):
    def __tensor_flatten__(self):
        return ["inner"], None


class Broken(Opaque):
    def __tensor_flatten__(self):
        raise KeyError("inner")


def same(make):
    return lambda x: (make(x), x)


def uncoalesced(x):
    coo = x.to_sparse()
    indices, quarters = coo.indices().repeat(1, 4), coo.values().repeat(4) / 4
    return torch.sparse_coo_tensor(indices, quarters, x.shape, check_invariants=True)


def jagged_with_gaps(x):
    padded = torch.full((2, 5, 6), torch.nan, dtype=x.dtype)
    padded[0, 1:2], padded[1, 1:4] = x[:1], x[1:]
    return torch.nested.narrow(padded, 1, 1, torch.tensor([1, 3]), layout=torch.jagged)


def inference(x):
    with torch.inference_mode():
        return x.clone()


READABLE = {
    "parameter": same(torch.nn.Parameter),
    "needs grad": same(lambda x: x.clone().requires_grad_() * 1),
    "inference": same(inference),
    "subclass": same(lambda x: x.as_subclass(Tagged)),
    "wrapper": same(Flattenable),
    "wrapper of wrapper": same(lambda x: Flattenable(Flattenable(x))),
    "transposed": lambda x: (x.t(), x.t().contiguous()),
    "sliced": lambda x: (x[1:, ::2], x[1:, ::2].contiguous()),
    "expanded": lambda x: (x.expand(3, 4, 6), x.repeat(3, 1, 1)),
    "negative view": lambda x: (x._neg_view(), -x),
    "complex": lambda x: (torch.complex(torch.zeros_like(x), x), x.abs()),
    "conjugate": lambda x: (torch.complex(torch.zeros_like(x), x).conj(), x.abs()),
    "coo": same(lambda x: x.to_sparse()),
    "hybrid coo": same(lambda x: x.to_sparse(1)),
    "uncoalesced": same(uncoalesced),
    "csr": same(lambda x: x.to_sparse_csr()),
    "csc": same(lambda x: x.to_sparse_csc()),
    "bsr": same(lambda x: x.to_sparse_bsr((2, 2))),
    "bsc": same(lambda x: x.to_sparse_bsc((2, 3))),
    "empty sparse": lambda x: (torch.zeros(4, 6).to_sparse(), torch.zeros(4, 6)),
    "nested": same(lambda x: torch.nested.nested_tensor([x[:1], x[1:]])),
    "nested view": same(lambda x: torch.nested.nested_tensor([x[:1], x[1:]]).transpose(1, 2)),
    "jagged": same(lambda x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged)),
    "jagged with gaps": same(jagged_with_gaps),
    "zero tensor": lambda x: (torch._efficientzerotensor(4, 6)[1:], torch.zeros(3, 6)),
    "empty": lambda x: (x[:0], torch.zeros(0, 6)),
    "scalar": lambda x: (x[1, 2], x[1, 2].clone()),
}
if torch.backends.mkldnn.is_available():
    READABLE["mkldnn"] = same(lambda x: x.to_mkldnn())


def freed():
    view = torch.ones(100)[10:]
    view.untyped_storage().resize_(0)
    return view


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3)


VALUELESS = {
    "meta": lambda: torch.ones(9, device="meta")[2:],
    "fake": fake,
    "uninitialized": torch.nn.UninitializedParameter,
}
UNREADABLE = {
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    "freed": freed,
    "Opaque": lambda: Opaque(torch.ones(3)),
    "Broken": lambda: Broken(torch.ones(3)),
    "bits8": lambda: torch.ones(3, dtype=torch.uint8).view(torch.bits8),
}


def matrix(bad=None):
    x = torch.arange(-8.0, 16.0).reshape(4, 6).clone()
    x[2] = 0
    if bad is not None:
        x[1, 2] = bad
    return x


def every_scan(tensors):
    return [
        measure.scan_peaks(tensors),
        measure.scan_norms(tensors),
        measure.scan_stats(tensors),
        measure.scan_range(tensors, 0, 5),
        measure.scan_exponents(tensors),
    ]

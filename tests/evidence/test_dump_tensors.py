"""Any tensor goes into a dump and comes back, or is omitted with a reason."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from amp_guard import GuardConfig, Incident
from amp_guard.evidence.dump import load_dump
from amp_guard.evidence.dump_writer import write_dump

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def round_trip(folder, tensors, **options):
    incident = Incident(step=0, phase="forward", cause="overflow")
    write_dump(incident, tensors, folder=folder, options=GuardConfig(**options), render=repr)
    return load_dump(incident.dump)


def grid():
    values = torch.arange(12.0).reshape(3, 4)
    values[1, 2], values[2, 0] = torch.inf, torch.nan
    return values


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("the dump ran the subclass's own code")


class Opaque(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (3,), dtype=torch.float32)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


SAME = {
    "transposed": lambda: grid().t(),
    "sliced": lambda: grid()[1:, ::2],
    "expanded": lambda: grid()[1].expand(5, 4),
    "channels last": lambda: grid().view(1, 3, 2, 2).to(memory_format=torch.channels_last),
    "scalar": lambda: torch.tensor(torch.inf),
    "empty": lambda: torch.zeros(0, 3),
    "parameter": lambda: torch.nn.Parameter(grid()),
    "in a graph": lambda: grid().requires_grad_() * 2,
    "bool": lambda: grid() > 3,
    "int64": lambda: torch.tensor([2**62 + 1, -1]),
    "bfloat16": lambda: grid().bfloat16(),
    "complex32": lambda: torch.complex(grid(), -grid()).to(torch.complex32),
    "conjugated complex128": lambda: torch.complex(grid().double(), grid().double()).conj(),
    "negated": lambda: torch.complex(grid(), grid()).conj().imag,
    "float8_e4m3fn": lambda: grid().to(torch.float8_e4m3fn),
    "float8_e5m2fnuz": lambda: grid().to(torch.float8_e5m2fnuz),
    "sparse": lambda: grid().to_sparse(),
    "sparse complex": lambda: torch.complex(grid(), grid()).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [[1.0, 2.0], [3.0, 4.0]], (3, 2)),
    "csr": lambda: grid().to_sparse_csr(),
}


@pytest.mark.parametrize("kind", SAME)
def test_a_tensor_comes_back_with_its_dtype_shape_and_values(tmp_path, kind):
    tensor = SAME[kind]()
    back = round_trip(tmp_path, {"input 0": tensor}).tensors["input 0"]
    assert (back.dtype, back.shape) == (tensor.dtype, tensor.shape)
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    expected = tensor.detach().to_dense().to(wide)
    torch.testing.assert_close(back.to_dense().to(wide), expected, rtol=0, atol=0, equal_nan=True)


def test_tensors_that_share_memory_are_each_saved(tmp_path):
    base = torch.arange(6.0)
    dump = round_trip(tmp_path, {"a": base, "b": base, "c": base[2:4]})
    assert [t.tolist() for t in dump.tensors.values()] == [base.tolist(), base.tolist(), [2, 3]]


def test_wrappers_are_saved_as_the_plain_values_inside(tmp_path):
    ones = torch.ones(2)
    tensors = {
        "subclass": ones.as_subclass(Tagged),
        "wrapper": TwoTensor(ones, ones * 2),
        "nested": torch.nested.nested_tensor([ones, torch.zeros(1)]),
        "quantized": torch.quantize_per_tensor(ones, 0.5, 0, torch.qint8),
    }
    back = round_trip(tmp_path, tensors).tensors
    assert {name: tensor.tolist() for name, tensor in back.items()} == {
        "subclass": [1, 1],
        "wrapper": [1, 1, 2, 2],
        "nested": [1, 1, 0],
        "quantized": [1, 1],
    }


def test_a_dtensor_is_saved_as_its_local_shard(tmp_path):
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        sharded = DTensor.from_local(torch.ones(3), init_device_mesh("cpu", (2,)), [Shard(0)])
        dump = round_trip(tmp_path, {"weight": sharded})
    finally:
        dist.destroy_process_group()
    assert dump.tensors["weight"].tolist() == [1, 1, 1]
    assert (dump.path.name, dump.writer.rank, dump.writer.world_size) == ("step-0-rank-1", 1, 2)


def test_an_unreadable_tensor_loses_only_itself(tmp_path):
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    odd = {
        "meta": torch.ones(2, device="meta"),
        "opaque": Opaque(),
        "freed": freed,
        "no tensor": None,
        "__metadata__": torch.ones(1),
    }
    dump = round_trip(tmp_path, {**odd, "plain": torch.ones(2)})
    assert list(dump.tensors) == ["plain"]
    assert list(dump.omitted) == list(odd)
    assert dump.omitted["meta"] == "it is a meta tensor"


def test_a_tensor_over_the_cap_is_passed_over_for_later_ones(tmp_path):
    tensors = {
        "first": torch.ones(2**17),
        "too large": torch.ones(2**18),
        "a terabyte if it were copied": torch.ones(1).expand(2**38),
        "sparse": torch.sparse_coo_tensor([[5]], [1.0], (2**38,)),
        "last": torch.ones(2**16),
    }
    dump = round_trip(tmp_path, tensors, max_dump_mb=1)
    assert list(dump.tensors) == ["first", "sparse", "last"]
    assert dump.omitted["too large"] == "it takes 1.0 MiB, and max_dump_mb left 524,288 bytes"
    assert (dump.path / "tensors.safetensors").stat().st_size < 2**20


def test_a_cap_of_zero_writes_no_values(tmp_path):
    dump = round_trip(tmp_path, {"input 0": torch.ones(1)}, max_dump_mb=0)
    assert (dump.tensors, dump.omitted) == ({}, {"input 0": "max_dump_mb is 0"})


def test_writing_is_out_of_sight_of_modes_and_default_devices(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(f"the mode saw {func}")

    incident, tensors = Incident(0, "forward", "overflow"), {"x": grid().t()}
    with torch.device("meta"), Refuse():
        write_dump(incident, tensors, folder=tmp_path, options=GuardConfig(), render=repr)
    assert load_dump(incident.dump).tensors["x"].shape == (4, 3)

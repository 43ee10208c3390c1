"""Steps whose values pass where the recorder cannot follow them."""

import io
import math
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from tests.batches.clips import Clips, fit
from tests.batches.test_samples import indices
from tests.support import FORWARD, caught, line_of, net

pytestmark = pytest.mark.usefixtures("sandbox")


def through_pickle(x):
    return pickle.loads(pickle.dumps(x))


def through_torch_load(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def incident_with(detour, value=FORWARD, **options):
    def prepare(batch):
        return batch | {"x": detour(batch["x"])}

    with caught(max_dumps=0, **options) as error:
        fit(net(), DataLoader(Clips({29: value}), 6), prepare=prepare)
    return error.value.incident


@pytest.mark.parametrize("detour", [through_pickle, through_torch_load])
def test_a_tensor_that_is_unpickled_in_the_step_is_replayed(detour):
    incident = incident_with(detour)
    assert line_of(incident) == "log"
    assert indices(incident) == [29]


def test_a_tensor_that_the_step_resizes_is_replayed():
    spare = [torch.zeros(0) for _ in range(8)]
    incident = incident_with(lambda x: torch.mul(x, 1, out=spare.pop()))
    assert (line_of(incident), indices(incident)) == ("log", [29])


@torch.library.custom_op("detours::flipped", mutates_args=())
def flipped(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy()[::-1].copy())


@torch.library.custom_op("detours::flip_into", mutates_args=["target"])
def flip_into(x: torch.Tensor, target: torch.Tensor) -> None:
    target.numpy()[:] = x.numpy()[::-1]


def into_new(x):
    flip_into(x, target := torch.empty_like(x))
    return target


def into_zeros(x):
    torch.ops.detours.flip_into(x, target := torch.zeros(x.shape))
    return target


def in_place(x):
    flip_into(x.clone(), x)
    return x


def numpy_view(x):
    return torch.from_numpy(x.numpy())


def numpy_flipped(x):
    return torch.from_numpy(x.numpy()[::-1].copy())


@pytest.mark.parametrize(("value", "depth"), [(FORWARD, "step"), (math.nan, "op")])
@pytest.mark.parametrize("detour", [flipped, into_new, into_zeros, numpy_view])
def test_rows_are_followed_through_a_librarys_op(detour, value, depth):
    assert indices(incident_with(detour, value, depth=depth)) == [29]


@pytest.mark.parametrize(("value", "depth"), [(FORWARD, "step"), (math.nan, "op")])
@pytest.mark.parametrize("detour", [in_place, numpy_flipped])
def test_rows_that_moved_unseen_are_not_named(detour, value, depth):
    incident = incident_with(detour, value, depth=depth)
    assert (incident.samples, incident.batch_index) == ([], 4)

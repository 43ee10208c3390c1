"""The dataset index is right or absent, whatever is done to the samples' order."""

import dataclasses
import gc
import itertools
import multiprocessing
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, Subset, default_collate, get_worker_info

import amp_guard
from amp_guard.samples import forking
from amp_guard.vocabulary.records import Sample
from tests.batches.test_samples import incident_of, learn

pytestmark = [
    pytest.mark.usefixtures("sandbox"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
BAD = 7
LISTED = (
    "the row's dataset index is not known; batch 1 has indices 6, 7, 8, 9, 10, 11, "
    "unless the collate function brings in other samples"
)


class Waves:
    """Sample `BAD` is zeros, of which the logarithm is infinite."""

    def __init__(self, ragged=False, noise=0.0, named=True):
        self.ragged, self.noise, self.named = ragged, noise, named

    def __len__(self):
        return 12

    def __getitem__(self, index):
        x = torch.arange(1.0, 4 + self.ragged * (index * 5 % 7)) + index
        x = x + self.noise * torch.rand(len(x)) if self.noise else x
        return {"x": x * (index != BAD)} | ({"path": f"{index}.wav"} if self.named else {})


def incident_with(data, prepare=lambda batch: batch["x"], **options):
    model = nn.Linear(1, 1)
    loader = data if isinstance(data, DataLoader) else DataLoader(data, 6, **options)

    def loss(batch):
        x = prepare(batch).log()
        return model(x.view(len(x), -1).mean(1, keepdim=True)).square().mean()

    return incident_of(learn, model, loader, loss)


def named(incident):
    return [(sample.row, sample.index) for sample in incident.samples]


def prepending(samples):
    out = []
    for sample in samples:
        out = [sample, *out]
    return default_collate(out)


def padding(samples):
    x = pad_sequence([sample.pop("x") for sample in samples], True, 1.0)
    return {"x": x, "number": torch.arange(len(x)), **default_collate(samples)}


def by_length(samples):
    samples.sort(key=lambda sample: -len(sample["x"]))
    return padding(samples)


def shuffling(samples):
    return default_collate(random.sample(samples, len(samples)))


def filtering(samples):
    return default_collate([sample for sample in samples if sample["path"] != "6.wav"])


def joining(samples):
    lengths = torch.tensor([len(sample["x"]) for sample in samples])
    return {"x": torch.cat([sample["x"] for sample in samples]), "lengths": lengths}


@pytest.mark.parametrize(
    ("collate", "ragged", "row", "workers"),
    [
        (prepending, False, 4, 0),
        (prepending, False, 4, 1),
        (padding, True, 1, 0),
        (by_length, True, 5, 0),
        (by_length, True, 5, 1),
        (filtering, False, 0, 0),
        (joining, True, 5, 0),
        (shuffling, False, None, 0),
        (shuffling, False, None, 1),
    ],
)
def test_rearranged_samples_keep_their_index(collate, ragged, row, workers):
    incident = incident_with(Waves(ragged), collate_fn=collate, num_workers=workers)
    (sample,) = incident.samples
    assert (sample.index, incident.notes) == (BAD, [])
    assert row in (None, sample.row)


@dataclasses.dataclass(slots=True)
class Flipped:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x.flip(0)


def test_a_dataclass_that_reorders_its_field():
    def collate(samples):
        return Flipped(default_collate(samples)["x"])

    assert named(incident_with(Waves(), lambda batch: batch.x, collate_fn=collate)) == [(4, BAD)]


def mixing(partners):
    def collate(samples):
        batch = default_collate(samples)
        return batch | {"x": batch["x"] * partners(batch["x"])}

    return collate


def mixing_the_first_batches():
    """Collating again does not mix, as happens by chance if a collate function seldom does."""
    calls = itertools.count()
    return mixing(lambda x: x.flip(0) if next(calls) < 2 else 1)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: mixing(lambda x: x.flip(0)), {}),
        (lambda: mixing(lambda x: x.roll(1, 0)), {"num_workers": 1}),
        (lambda: mixing(lambda x: x[torch.randperm(len(x))]), {}),
        (lambda: mixing(lambda x: 1 + torch.rand_like(x)), {}),
        (mixing_the_first_batches, {}),
    ],
    ids=["flip", "roll", "mixup", "noise", "seldom"],
)
def test_mixed_rows_have_no_index_and_the_batch_is_listed(make, options):
    torch.manual_seed(0)
    incident = incident_with(Waves(), collate_fn=make(), **options)
    assert {sample.index for sample in incident.samples} == {None}
    assert incident.notes == [LISTED]


def test_a_row_that_two_samples_give_has_no_index():
    def collate(samples):
        return default_collate([Waves()[BAD] if s["path"] == "6.wav" else s for s in samples])

    assert named(incident_with(Waves(), collate_fn=collate)) == [(0, None), (1, None)]


def test_joined_samples_that_happen_to_fill_as_many_rows():
    def collate(samples):
        batch = default_collate(samples)
        repeats = [{"6.wav": 0, "8.wav": 2}.get(path, 1) for path in batch["path"]]
        return batch | {"x": batch["x"].repeat_interleave(torch.tensor(repeats), 0)}

    assert incident_with(Waves(), collate_fn=collate).samples == [Sample(0)]


@pytest.mark.parametrize(
    ("workers", "has_path", "index"), [(0, False, BAD), (1, True, BAD), (1, False, None)]
)
def test_random_augmentation(workers, has_path, index):
    data = Waves(noise=0.1, named=has_path)
    assert named(incident_with(data, collate_fn=prepending, num_workers=workers)) == [(4, index)]


class OpenedInWorker(Waves):
    def __getitem__(self, index):
        return self.opened[index]


def test_a_dataset_that_each_worker_opens():
    def open_it(_):
        get_worker_info().dataset.opened = Waves()

    options = {"collate_fn": prepending, "num_workers": 1, "worker_init_fn": open_it}
    assert named(incident_with(OpenedInWorker(), **options)) == [(4, BAD)]


class ReadsBackwards(Waves):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices, reverse=True)]


class WholeBatches(Waves):
    def __getitem__(self, indices):
        return prepending([Waves()[index] for index in indices])


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(ReadsBackwards(), 6),
        DataLoader(Subset(ReadsBackwards(), range(12)), 6),
        DataLoader(WholeBatches(), None, sampler=BatchSampler(range(12), 6, False)),
        DataLoader(Waves(), batch_sampler=[[0, 1], (11, 7, 2, 3, 4, 5)], collate_fn=prepending),
    ],
    ids=["__getitems__", "subset", "whole batches", "batch sampler"],
)
def test_other_ways_to_make_a_batch(loader):
    assert named(incident_with(loader)) == [(4, BAD)]


class Tokens(nn.Embedding):
    """Token 9 is fatal."""

    def __init__(self):
        super().__init__(32, 1)

    def forward(self, ids):
        return (super().forward(ids)[..., 0] / (ids != 9)).mean(1)


def texts(ragged=False):
    lengths = [4 + ragged * (n % 3) for n in range(12)]
    return [[9 if n == BAD else 10 + n] * length for n, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("name", "options", "index"),
    [
        ("DataCollatorWithPadding", {}, BAD),
        ("DataCollatorForSeq2Seq", {}, BAD),
        ("DataCollatorForLanguageModeling", {"mlm": False}, BAD),
        ("DataCollatorForLanguageModeling", {"mlm_probability": 0.3, "seed": 1}, None),
    ],
)
def test_the_collators_of_transformers(name, options, index):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(32)}, "w2")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", mask_token="w1"
    )
    data = [{"input_ids": ids} for ids in texts(ragged=True)]
    model = Tokens()
    loader = DataLoader(data, 6, collate_fn=getattr(transformers, name)(tokenizer, **options))
    incident = incident_of(learn, model, loader, lambda batch: model(batch["input_ids"]).sum())
    assert named(incident) == [(1, index)]


def in_place(move):
    def prepare(batch):
        for tensor in batch.values():
            tensor.copy_(move(tensor))
        return batch

    return prepare


def rebound(move):
    def prepare(batch):
        batch.update({key: move(tensor) for key, tensor in batch.items()})
        return batch

    return prepare


def through_numpy(move):
    def prepare(batch):
        order = move(torch.arange(6)).numpy()
        for array in map(np.asarray, batch.values()):
            array[:] = array[order]
        return batch

    return prepare


@pytest.mark.parametrize("how", [in_place, rebound, through_numpy])
@pytest.mark.parametrize(
    "move",
    [lambda t: t.flip(0), lambda t: t.roll(1, 0), lambda t: t[[1, 0, 2, 3, 4, 5]]],
    ids=["flip", "roll", "swap"],
)
def test_a_loop_that_reorders_integers_gives_no_wrong_index(how, move):
    data = [{"in": {"ids": torch.tensor(t), "y": torch.rand(())}} for t in texts()]
    model = Tokens()

    def loss(batch):
        batch = how(move)(batch["in"])
        return (model(batch["ids"]) - batch["y"]).square().mean()

    incident = incident_of(learn, model, DataLoader(data, 6), loss)
    assert incident.batch_index == 1
    assert {sample.index for sample in incident.samples} <= {BAD, None}


def test_a_loop_that_reorders_floats_in_place():
    data = [{"x": torch.full((2,), torch.nan if n == BAD else n / 2), "n": n} for n in range(12)]
    model, flip = nn.Linear(2, 1), in_place(lambda t: t.flip(0))
    incident = incident_of(learn, model, DataLoader(data, 6), lambda b: model(flip(b)["x"]).sum())
    assert incident.samples == [Sample(4, 0, BAD, {"n": BAD})]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_collating_again_leaves_no_trace(is_frozen, tmp_path, capfd):
    def run(enabled):
        torch.manual_seed(0)
        random.seed(0)
        own, count, shared = np.random.default_rng(0), itertools.count(), multiprocessing.Value("i")
        (tmp_path / "in").write_text("abcdefgh")
        model, seen = nn.Linear(3, 1), []
        with open(tmp_path / "in", "rb", 0) as source, open(tmp_path / "out", "wb", 0) as log:

            def collate(samples):
                with shared.get_lock():
                    shared.value += 1
                drawn = torch.rand(1).item(), random.random(), own.random()
                seen.append((*drawn, next(count), shared.value, source.read(1)))
                print("collating", flush=True)
                log.write(b".")
                return prepending(samples)

            # The first batch is the bad one.
            loader = DataLoader(Waves(), 3, sampler=range(6, 12), collate_fn=collate)
            if is_frozen:
                gc.freeze()
            with amp_guard.check(skip_bad_steps=1, max_dumps=0, enabled=enabled) as guard:
                learn(model, loader, lambda batch: model(batch["x"].log()).square().mean())
        return guard, seen, (tmp_path / "out").read_text(), capfd.readouterr().out

    guard, *guarded = run(True)
    assert guarded == list(run(False)[1:])
    assert len(guard.incidents[0].samples) == 1


def blocks():
    threading.Event().wait()


def raises():
    raise ValueError


def exits():
    raise SystemExit


@pytest.mark.parametrize("refuse", [blocks, raises, exits])
def test_a_collate_function_that_refuses_a_longer_list(refuse, monkeypatch):
    monkeypatch.setattr(forking, "MOST_SECONDS", 1)
    incident = incident_with(Waves(), collate_fn=lambda s: refuse() if s[6:] else prepending(s))
    assert (named(incident), incident.notes) == ([(4, None)], [LISTED])


def test_the_samples_of_at_most_two_batches_are_held():
    made = []

    def collate(samples):
        made.append(weakref.ref(samples[0]["x"]))
        return default_collate(samples)

    batches = DataLoader(Waves(), 1, collate_fn=collate)
    with amp_guard.check():
        for _ in batches:
            assert sum(ref() is not None for ref in made) <= 2
    assert not any(ref() is not None for ref in made)

"""Values from outside the step, which are data or state, and values that go through Python."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_guard
from tests.support import FORWARD, batches, caught, line_of, net

transformers = pytest.importorskip("transformers")


def fit(model, loss_at, steps=5, after=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()
        if after is not None:
            after(step)


def assert_state(incident, name):
    assert (incident.phase, incident.cause, incident.samples) == ("state", "bad_state", [])
    assert f"`{name}`" in incident.explanation[0]
    assert "sample" not in " ".join(incident.advice)
    assert "damaged" not in " ".join(incident.state)


@pytest.mark.parametrize("first", [0, 3])
def test_a_table_from_before_the_block_is_state(first, depth):
    model, data, table = net(), batches(), torch.ones(50)
    table[49] = torch.nan
    picks = [torch.full((8,), 49 if step == first else 0) for step in range(5)]
    with caught(depth=depth) as info:
        fit(model, lambda n: (table[picks[n]] * model(data[n][0]).sum(1)).mean())
    assert_state(info.value.incident, "table")
    assert "inside" in info.value.incident.advice[0]
    assert ('depth="op"' in info.value.incident.advice[0]) == (depth != "op")


def test_a_bank_is_blamed_on_the_line_that_last_wrote_it():
    model, data, bank = net(), batches(), torch.ones(20, 2)

    def remember(step):
        bank[step + 10] = torch.zeros(2) / (step - 1)  # write

    with caught() as info:
        fit(model, lambda n: (model(data[n][0]) @ bank[: 7 + 2 * n].T).mean(), after=remember)
    assert_state(info.value.incident, "bank")
    assert (info.value.incident.step, line_of(info.value.incident)) == (3, "write")


def test_a_module_s_plain_tensor_is_state_and_is_named(depth):
    model = nn.Sequential(nn.Linear(4, 2))
    model[0].shift = torch.tensor([1.0, math.nan])
    model[0].register_forward_hook(lambda module, _, out: out + module.shift)
    with caught(depth=depth) as info:
        fit(model, lambda n: model(torch.ones(2, 4)).sum())
    assert_state(info.value.incident, "0.shift")


def test_a_replay_starts_from_the_attribute_that_the_step_found():
    class Carrier(nn.Linear):
        def forward(self, x):
            out = super().forward(x.log()) + getattr(self, "carried", 0)  # log
            self.carried = out.detach()
            return out

    model = Carrier(4, 2)
    with caught() as info:
        fit(model, lambda n: model(torch.full((2, 4), 2.5 - n)).sum())
    assert (info.value.incident.step, line_of(info.value.incident)) == (3, "log")


def test_a_moving_average_in_a_list_is_state():
    model, data = nn.Linear(4, 2), batches()
    shadows = [p.detach().clone() for p in model.parameters()]
    shadows[0][1, 0] = torch.nan
    with caught() as info:
        fit(
            model,
            lambda n: model(data[n][0]).sum(),
            after=lambda n: shadows[0].lerp_(model.weight.data, 0.1),
        )
        model.weight.data.copy_(shadows[0])
    assert (info.value.incident.phase, info.value.incident.samples) == ("state", [])


@pytest.mark.parametrize("way", ["slice", "index", "loader"])
def test_labels_that_the_loop_cuts_from_a_data_set_are_input(way, depth):
    model, x, y = net(), torch.randn(40, 4), torch.randn(40, 2)
    y[27, 0] = torch.nan
    loader = iter(DataLoader(TensorDataset(x, y), 8))

    def loss_at(step):
        rows = slice(8 * step, 8 * step + 8) if way == "slice" else torch.arange(8) + 8 * step
        given, wanted = next(loader) if way == "loader" else (x[rows], y[rows])
        return F.mse_loss(model(given), wanted)

    with caught(depth=depth) as info:
        fit(model, loss_at)
    assert (info.value.incident.step, info.value.incident.cause) == (3, "bad_input")


def test_a_model_that_changes_its_argument_is_replayed_from_what_it_was_given():
    class Graph:
        def __init__(self, x):
            self.store = {"x": x}

    class Rewriter(nn.Linear):
        def forward(self, graph):
            graph.store["x"] = graph.store["x"].log()  # log
            return super().forward(graph.store["x"])

    model = Rewriter(4, 2)
    with caught() as info:
        fit(model, lambda n: model(Graph(torch.full((2, 4), 2.5 - n))).sum())
    assert (line_of(info.value.incident), info.value.incident.cause) == ("log", "invalid")


def test_a_cache_takes_no_blame_for_what_generation_wrote_into_it(depth):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, eos_token_id=None, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.model.embed_tokens.weight.data[6:, 0] = torch.nan
    with caught(model, depth=depth) as info:
        model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=3, suppress_tokens=list(range(6)))
    assert (info.value.incident.op, info.value.incident.module) == (
        "embedding",
        "model.embed_tokens",
    )


def scaled(number):
    return torch.tensor([number * factor for factor in (1.0, 2.0)])


def chosen(number):
    doubled = number * (2.0 if number else 1.0)
    return torch.tensor([doubled, doubled])


ROUND_TRIPS = {
    "item": lambda ratio: 2 * ratio.sum().item(),
    "float": lambda ratio: float(ratio.sum()),
    "tolist": lambda ratio: torch.tensor(ratio.tolist()),
    "items": lambda ratio: torch.tensor([each.item() for each in ratio]),
    "comprehension": lambda ratio: scaled(ratio.sum().item()),
    "conditional": lambda ratio: chosen(ratio.sum().item()),
    "numpy": lambda ratio: torch.from_numpy(np.sqrt(ratio.numpy())),
    "asarray": lambda ratio: torch.as_tensor(np.asarray(ratio) + 1),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("way", ROUND_TRIPS)
def test_a_value_is_followed_through_python(way, inside, depth):
    def weighted(out, count):
        ratio = torch.ones(2) / count  # ratio
        return out * ROUND_TRIPS[way](ratio)

    class Weighted(nn.Linear):
        def forward(self, x, count):
            return weighted(super().forward(x), count) if inside else super().forward(x)

    def loss_at(step):
        count = torch.tensor([3.0 - step, 1.0])
        out = model(torch.ones(3, 4), count)
        return (out if inside else weighted(out, count)).sum()

    model = Weighted(4, 2)
    with caught(depth=depth) as info:
        fit(model, loss_at)
    found = info.value.incident
    assert (found.step, line_of(found), found.cause) == (3, "ratio", "divide_by_zero")


def test_a_value_is_followed_through_a_comprehension_in_the_loop_itself(depth):
    model = nn.Linear(4, 2)
    with caught(depth=depth) as info:
        number = torch.full((3,), -1.0).log().mean().item()  # log
        factors = torch.tensor([number * factor for factor in (1.0, 2.0)])
        (model(torch.ones(3, 4)) * factors).mean().backward()
    assert (line_of(info.value.incident), info.value.incident.cause) == ("log", "invalid")


def by_index(out):
    out[:, 0] = math.nan
    return out


PLACEHOLDERS = {
    "index": by_index,
    "pad": lambda out: F.pad(out, (1, 0), value=math.nan),
    "where": lambda out: torch.where(out > 1e9, out, math.nan),
    "full": lambda out: (out, torch.full((2,), math.nan)),
    "number": lambda out: (out, torch.tensor(math.nan)),
    "list": lambda out: out + torch.tensor([math.nan, math.nan]),
    "edges": lambda out: out + torch.tensor([1.0, math.inf]),
}


@pytest.mark.parametrize("way", PLACEHOLDERS)
def test_a_value_that_a_model_fills_in_is_deliberate(way):
    class Padded(nn.Linear):
        def forward(self, x):
            return PLACEHOLDERS[way](super().forward(x))

    model = Padded(4, 2)
    with amp_guard.check() as guard, torch.no_grad():
        model(torch.ones(3, 4))
    assert (guard.incidents, guard.alerts) == ([], [])


def test_a_mask_that_is_made_by_multiplying_gets_advice_about_masks():
    model, mask = nn.Linear(4, 2), torch.tensor([0.0, 1.0])
    with caught() as info:
        (model(torch.ones(4)) + mask * -math.inf).softmax(0)[0].backward()
    assert "masked_fill" in info.value.incident.advice[0]


def test_a_number_from_the_step_before_is_pointed_to_or_followed(depth):
    model, data, weight = net(), batches(), [1.0]

    def loss_at(step):
        loss = model(data[step][0]).sum() * weight[0]  # use
        weight[0] = (torch.ones(()) / (2 - step)).item()  # ratio
        return loss

    with caught(depth=depth) as info:
        fit(model, loss_at)
    assert line_of(info.value.incident) == ("ratio" if depth == "op" else "use")
    assert ("has left torch" in str(info.value)) == (depth != "op")
    assert "masked" not in str(info.value)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_rows_from_a_list_are_input_under_the_user_s_names(bad, depth):
    model, rows = nn.Linear(2, 1), [[1.0, 2.0], [bad, 3.0]]
    with caught(depth=depth) as info:
        fit(model, lambda n: model(torch.tensor(rows)).sum())
    assert info.value.incident.cause == "bad_input"
    assert "through tensor" in str(info.value) and "lift_fresh" not in str(info.value)


def test_rows_from_a_list_that_spoil_running_statistics_are_an_incident():
    model, rows = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), [[1.0, 2.0], [math.nan, 3.0]]
    with caught() as info, torch.no_grad():
        model(torch.tensor(rows))
    assert info.value.incident.cause == "bad_input"


def test_a_logged_nan_is_not_taken_for_the_source_of_the_next_batch(depth):
    model, arrays = nn.Linear(2, 1), np.full((2, 2, 2), 1, "float32")
    arrays[:, 0, 0] = -1, np.nan
    optimizer = torch.optim.SGD(model.parameters())
    with amp_guard.check(depth=depth, skip_bad_steps=2) as guard:
        for array in arrays:
            (loss := model(torch.from_numpy(array).log()).sum()).backward()
            optimizer.step()
            loss.item()
    assert [incident.cause for incident in guard.incidents] == ["invalid", "bad_input"]


@pytest.mark.parametrize("kind", [ValueError, AssertionError, KeyError, FloatingPointError])
def test_any_error_gets_the_note_if_a_bad_value_may_be_behind_it(kind):
    def match(cost):
        if not (cost < 1e9).all():
            raise kind("no ranking")

    with pytest.raises(kind) as info, amp_guard.check():
        match(net()(batches(1, {0: FORWARD})[0][0]).detach().numpy())
    assert "# log" in info.value.__notes__[0]


def test_an_error_in_a_healthy_step_costs_no_replay():
    model, calls = net(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(KeyError) as info, amp_guard.check():
        {}[model(batches(1)[0][0]).dim()]
    assert (calls, hasattr(info.value, "__notes__")) == ([1], False)


@pytest.mark.parametrize("way", ["number", "array"])
def test_a_nan_that_is_only_logged_takes_no_blame(way, depth):
    model, weights = nn.Linear(4, 1), np.array([1, 1, np.nan], "float32")

    def loss_at(step):
        out = model(torch.ones(3, 4))
        logged = out[out > 100].mean().item()  # noqa: F841
        weight = (
            float(weights[step]) if way == "number" else torch.tensor(weights[: step + 1]).sum()
        )
        return out.sum() * weight

    with caught(depth=depth) as info:
        fit(model, loss_at)
    assert (info.value.incident.step, info.value.incident.op) in [(2, "mul"), (2, "sum")]
    assert "has left torch" not in str(info.value)


def test_a_missing_file_gets_no_note_about_a_nan():
    with pytest.raises(FileNotFoundError) as info, amp_guard.check():
        out = net()(batches(1, {0: FORWARD})[0][0])
        torch.load(f"no-such-{len(out)}")
    assert not hasattr(info.value, "__notes__")


def test_op_depth_finds_a_write_to_a_cache_whose_outputs_are_gone():
    class Reader(nn.Linear):
        def forward(self, cache):
            cache.values = torch.cat([cache.values, super().forward(cache.values[:1])])
            return cache.values.mean(0)

    model, cache = Reader(4, 4), type("Cache", (), {})()
    cache.values = torch.ones(1, 4)
    with caught(depth="op") as info, torch.no_grad():
        for step in range(20):
            cache.values[0] /= torch.tensor(float(step != 2))  # write
            model(cache).argmax()
    assert line_of(info.value.incident) == "write"


WRITES = {
    "lerp": lambda means, weights, rate: [
        mean.lerp_(weight, rate) for mean, weight in zip(means, weights, strict=True)
    ],
    "foreach_lerp": lambda means, weights, rate: torch._foreach_lerp_(means, weights, rate),
    "mul": lambda means, weights, rate: [mean.data.mul_(1 - rate) for mean in means],
}


@pytest.mark.parametrize("op", WRITES)
@pytest.mark.parametrize("is_a_teacher", [False, True])
@pytest.mark.parametrize(("width", "layers"), [(200, 1), (4, 40)], ids=["large", "many"])
def test_a_write_of_a_weight_that_was_not_copied_keeps_its_line(op, is_a_teacher, width, layers):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    means, weights, x = list(average.parameters()), list(model.parameters()), torch.ones(2, width)
    with caught() as info:
        for step in range(6):
            (model(x) - (average(x) if is_a_teacher else 0)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for mean, weight in zip(means[:-1], weights, strict=False):
                    mean.copy_(weight)
                WRITES[op](means[-1:], weights[-1:], math.nan if step == 3 else 0.1)
    found = info.value.incident
    assert (found.step, found.op, found.cause) == (4, op, "bad_state")
    assert f"{op}_(" in found.frame.source

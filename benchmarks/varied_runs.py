"""The faults of `rough_runs` in other models, with other optimizers, each drawn from a seed.

A fault that is drawn at random may do no harm, so each run comes with its healthy twin.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.rough_runs import Fault, Language, loop, set_rate

STEPS_AFTER_THE_FAULT = 50


def perceptron(draw):
    teacher = nn.Sequential(nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2)).requires_grad_(False)
    width, activation = draw.choice([24, 64]), draw.choice([nn.ReLU, nn.GELU, nn.SiLU])
    layers = nn.Linear(12, width), activation(), nn.Linear(width, width), activation()

    def batch(rows):
        x = torch.randn(rows, 12)
        return [x, 3 * teacher(x) + 0.1 * torch.randn(rows, 2)]

    return nn.Sequential(*layers, nn.Linear(width, 2)), batch, F.mse_loss


def convolution(draw):
    patterns, norm = torch.randn(5, 2, 4, 4), draw.choice([nn.Identity, nn.BatchNorm2d])
    layers = nn.Conv2d(2, 6, 3), norm(6), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1)

    def batch(rows):
        labels = torch.randint(5, (rows,))
        return [0.6 * patterns[labels] + torch.randn(rows, 2, 4, 4), labels]

    return nn.Sequential(*layers, nn.Linear(24, 5)), batch, F.cross_entropy


class Embedder(nn.Module):
    """Column 0 is the length of a row's features. A tiny one shows only in the gradient."""

    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(11, 16), nn.Linear(16, 2)

    def forward(self, x):
        features = self.project(x[:, 1:])
        return self.head(F.normalize(features - features.detach() * (1 - x[:, :1])))


def normalised(draw):
    teacher = nn.Linear(11, 2).requires_grad_(False)

    def batch(rows):
        x = torch.randn(rows, 11)
        return [F.pad(x, (1, 0), value=1.0), teacher(x)]

    return Embedder(), batch, F.mse_loss


class Encoder(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.tokens, self.places = nn.Embedding(16, 24), nn.Parameter(torch.randn(12, 24))
        self.layer = nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True)
        self.layer.norm_first, self.head = norm_first, nn.Linear(24, 16)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.layer(self.tokens(ids) + self.places, mask))


def transformer(draw):
    follows, back = torch.randperm(16), draw.choice([1, 2])

    def batch(rows):
        ids = torch.randint(16, (rows, 9))
        for t in range(back, 9):
            ids[:, t] = torch.where(torch.rand(rows) < 0.9, follows[ids[:, t - back]], ids[:, t])
        return [ids[:, :-1], ids[:, 1:]]

    model = draw.choice([lambda: Encoder(True), lambda: Encoder(False), lambda: Language(16)])()
    model.places = nn.Parameter(model.places[:8].detach())
    return model, batch, lambda logits, labels: F.cross_entropy(logits.mT, labels)


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam(weights, 3e-3),
    "adamw": lambda weights: torch.optim.AdamW(weights, 1e-2, betas=(0.9, 0.95)),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 2e-3),
}


class Setting:
    """What a fault is planted in. `planted` is False for the twin."""

    def __init__(self, seed, planted, tasks, optimizers=tuple(OPTIMIZERS), clips=(None, 1.0)):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        task, name, self.clip = draw.choice(tasks), draw.choice(optimizers), draw.choice(clips)
        self.model, self.batch, self.criterion = task(draw)
        self.optimizer = OPTIMIZERS[name](self.model.parameters())
        self.step, self.rows = draw.randrange(50, 130), draw.choice([16, 32])
        self.batches = [self.batch(self.rows) for _ in range(self.step + STEPS_AFTER_THE_FAULT)]
        self.test, self.planted = self.batch(512), planted
        self.dtype = draw.choice([torch.bfloat16, None])
        self.said = f"{task.__name__}, {name}" + ", clipped" * bool(self.clip)

    def spoil_rows(self, spoil):
        rows = sorted(self.draw.sample(range(self.rows), self.draw.choice([1, 2, 3])))
        if self.planted:
            spoil(*self.batches[self.step], rows)
        return Fault(self.step, ("bad_input",), tuple(rows))

    def run(self, fault, detail, before=None):
        def loss_of(x, y):
            return self.criterion(self.model(x).float(), y)

        parts = self.model, self.optimizer, self.batches, loss_of, self.test
        run = loop(*parts, before if self.planted else None, self.dtype, self.clip)
        return run, fault, f"{self.said}, {detail}"


def rows_in_the_wrong_unit(seed, planted):
    setting = Setting(seed, planted, [perceptron, convolution], clips=[None])
    factor = setting.draw.choice([50, 1000, 1e5])
    fault = setting.spoil_rows(lambda x, y, rows: x.__setitem__(rows, x[rows] * factor))
    return setting.run(fault, f"times {factor:g}")


def sentinel_labels(seed, planted):
    setting = Setting(seed, planted, [perceptron, normalised], clips=[None])
    value = setting.draw.choice([-999, 65535, 1e7])
    fault = setting.spoil_rows(lambda x, y, rows: y.__setitem__(rows, value))
    return setting.run(fault, f"{value:g}")


def rows_with_a_huge_gradient(seed, planted):
    setting = Setting(seed, planted, [normalised], clips=[None])
    setting.dtype, size = None, setting.draw.choice([1e-4, 1e-6])
    fault = setting.spoil_rows(lambda x, y, rows: x.__setitem__((rows, 0), size))
    return setting.run(fault, f"features of {size:g}")


def rate_jumps(seed, planted):
    setting = Setting(seed, planted, [perceptron, convolution, transformer])
    factor, length = setting.draw.choice([30, 100, 1000]), setting.draw.choice([1, 4, 50])
    rate, first = setting.optimizer.defaults["lr"], setting.step

    def before(step):
        set_rate(setting.optimizer, rate * (factor if first <= step < first + length else 1))

    return setting.run(Fault(first, ("learning_rate",)), f"times {factor} for {length}", before)


def weight_is_corrupted(seed, planted):
    setting = Setting(seed, planted, [perceptron, convolution, transformer])
    matrices = [each for each in setting.model.named_parameters() if each[1].dim() > 1]
    name, weight = setting.draw.choice(matrices)
    way = setting.draw.choice(["one bit", "one high bit", "rescaled", "zeroed", "noise"])

    def before(step):
        if step == setting.step:
            values = weight.detach().numpy().reshape(-1)
            if way == "noise":
                values += 20 * values.std() * torch.randn(len(values)).numpy()
            else:
                part = slice(7, 8) if "bit" in way else slice(None)
                values[part] *= {"one bit": 2**16, "rescaled": 64, "zeroed": 0}.get(way, 2.0**32)

    return setting.run(Fault(setting.step, ("bad_state",), name=name), f"{name} {way}", before)


def state_is_corrupted(seed, planted):
    setting = Setting(seed, planted, [perceptron, convolution, transformer], list(OPTIMIZERS)[1:])
    ways = {
        "SGD": [("momentum_buffer", 1e3), ("momentum_buffer", 1e5)],
        "RMSprop": [("square_avg", 0.0)],
    }
    adam = [("exp_avg_sq", 0.0), ("exp_avg_sq", 1e-6), ("exp_avg", 1e3), ("exp_avg", 1e5)]
    key, factor = setting.draw.choice(ways.get(type(setting.optimizer).__name__, adam))
    count = setting.draw.choice([1, None])

    def before(step):
        for state in list(setting.optimizer.state.values())[:count] if step == setting.step else ():
            state[key].mul_(factor)

    fault = Fault(setting.step, ("bad_state",), name=key)
    return setting.run(fault, f"{key} of {count or 'all'} times {factor:g}", before)


class Centre(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width, bias=False)
        self.requires_grad_(False).weight.copy_(torch.eye(width) - 1 / width)


def inputs_gain_an_offset(seed, planted):
    setting = Setting(seed, planted, [perceptron, convolution])
    setting.dtype, offset = torch.bfloat16, setting.draw.choice([1e3, 1e4])
    layers = {"centre": Centre(setting.test[0].shape[-1]), "body": setting.model}
    setting.model = nn.Sequential()
    for each in layers.items():
        setting.model.add_module(*each)
    for x, _ in setting.batches[setting.step :] if planted else ():
        x += offset
    return setting.run(Fault(setting.step, ("precision",), name="centre"), f"of {offset:g}")


def rate_is_too_high_for_attention(seed, planted):
    setting = Setting(seed, planted, [transformer], ["adam", "adamw"], [1.0])
    peak, rate = setting.draw.choice([0.2, 0.5]), setting.optimizer.defaults["lr"]

    def before(step):
        set_rate(setting.optimizer, max(rate, peak * min(step / 20, 1)))

    causes, steps = ("attention_logits", "learning_rate"), len(setting.batches)
    return setting.run(Fault(0, causes, within=steps, curable=False), f"{peak}", before)


KINDS = (
    rows_in_the_wrong_unit,
    sentinel_labels,
    rows_with_a_huge_gradient,
    rate_jumps,
    weight_is_corrupted,
    state_is_corrupted,
    inputs_gain_an_offset,
    rate_is_too_high_for_attention,
)

"""Small runs, each with one op that adds error, and healthy runs that look like them.

A fault's line ends in its function's name. With `fixed`, that line follows the finding's advice.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from tests.audit.models import Apply

BF16 = torch.bfloat16
FAULTS, HEALTHY = {}, {}


@dataclass
class Case:
    model: nn.Module
    loss: Callable
    dtype: torch.dtype = BF16


def fault(kind, op, module):
    return lambda build: FAULTS.setdefault(build.__name__, (build, kind, op, module))[0]


def healthy(build):
    return HEALTHY.setdefault(build.__name__, build)


def full_precision(on=True):
    return torch.autocast("cpu", enabled=False) if on else torch.enable_grad()


def with_head(width, **parts):
    model = nn.Sequential()
    for name, part in {**parts, "head": nn.Linear(width, 1)}.items():
        model.add_module(name, part if isinstance(part, nn.Module) else Apply(part))
    return model


def fitting(model, x, y):
    return lambda: F.mse_loss(model(x).float(), y)


def waves(angles):
    return torch.cat([angles.cos(), angles.sin()], -1)


RATES = 0.5 ** torch.arange(8.0)


# Positions


@fault("collapsed_positions", "mm", "rotary")
def angles_by_matmul(fixed):
    def rotary(positions):
        with full_precision(fixed):
            angles = positions[:, None] @ RATES[None]  # angles_by_matmul
        return waves(angles)

    model, positions = with_head(16, rotary=rotary), torch.arange(4000.0, 4064.0)
    return Case(model, fitting(model, positions, positions.sin()[:, None]))


@fault("collapsed_positions", "_to_copy", None)
def timesteps_cast_in_the_loop(fixed):
    model = with_head(16, clock=lambda t: waves(t.float()[:, None] * RATES))
    steps = torch.randint(520, 1000, (16,))

    def loss():
        t = steps.to(torch.float32 if fixed else BF16)  # timesteps_cast_in_the_loop
        return F.mse_loss(model(t).float(), steps.sin()[:, None])

    return Case(model, loss)


@fault("collapsed_positions", "arange", "encode")
def positions_in_the_models_dtype(fixed):
    def encode(x):
        dtype = torch.float32 if fixed else x.dtype
        positions = torch.arange(len(x), dtype=dtype)  # positions_in_the_models_dtype
        return x + waves(torch.outer(positions, RATES.to(dtype))).to(x.dtype)

    model, x = with_head(16, encode=encode).to(BF16), torch.zeros(2048, 16, dtype=BF16)
    return Case(model, fitting(model, x, torch.arange(2048).sin()[:, None]))


@fault("collapsed_positions", "_to_copy", "rotary")
def positions_in_float16(fixed):
    def rotary(positions):
        t = positions.float() if fixed else positions.half()  # positions_in_float16
        angles = torch.outer(t.float(), RATES)
        return torch.view_as_real(torch.polar(torch.ones_like(angles), angles)).flatten(1)

    model, positions = with_head(16, rotary=rotary), torch.arange(30_000, 30_032)
    return Case(model, fitting(model, positions, positions.sin()[:, None]), torch.float16)


@fault("collapsed_positions", "_to_copy", None)
def timesteps_as_indices(fixed):
    model, steps = with_head(8, table=nn.Embedding(1000, 8)), torch.arange(960.0, 992.0)

    def loss():
        t = steps.to(torch.float32 if fixed else BF16)  # timesteps_as_indices
        return F.mse_loss(model(t.long()).float(), steps.sin()[:, None])

    return Case(model, loss)


@fault("collapsed_positions", "_to_copy", "attend")
def linear_attention_bias(fixed):
    def attend(x):
        bias = 0.7 * torch.arange(3000.0, 3064.0)
        bias = bias if fixed else bias.to(BF16)  # linear_attention_bias
        future = torch.ones(64, 64, dtype=torch.bool).triu(1)
        return bias.float().expand(64, 64).masked_fill(future, -torch.inf).softmax(-1) @ x

    model, x = with_head(8, attend=attend), torch.randn(64, 8)
    return Case(model, fitting(model, x, x[:, :1]))


@fault("collapsed_positions", "_to_copy", None)
def times_taken_from_their_start(fixed):
    model, times = with_head(1), torch.arange(50_000.0, 50_064.0)[:, None]

    def loss():
        t = times.to(torch.float32 if fixed else BF16)  # times_taken_from_their_start
        return F.mse_loss(model((t - t[0]) / 32).float(), (times - 50_032) / 32)

    return Case(model, loss)


@fault("collapsed_positions", "mul", "clock")
def timesteps_that_take_the_rates_dtype(fixed):
    def clock(t):
        rates = RATES.to(torch.float32 if fixed else BF16)
        return waves(t[:, None] * rates)  # timesteps_that_take_the_rates_dtype

    model, steps = with_head(16, clock=clock), torch.randint(1000, (16,))
    return Case(model, fitting(model, steps, steps.sin()[:, None]))


@fault("collapsed_positions", "arange", "warp")
def pixel_grid(fixed):
    def warp(image):
        x = torch.arange(1024, dtype=torch.float32 if fixed else BF16)  # pixel_grid
        grid = torch.stack([(x + 0.5) / 512 - 1, torch.zeros_like(x)], -1)[None, None]
        return F.grid_sample(image, grid.float(), align_corners=False).view(-1, 1)

    model, image = with_head(1, warp=warp), torch.randn(1, 1, 1, 1024)
    return Case(model, fitting(model, image, image.view(-1, 1)))


@fault("collapsed_positions", "arange", "last")
def last_token_by_position(fixed):
    def last(x):
        at = torch.arange(1500, dtype=torch.float32 if fixed else BF16)  # last_token_by_position
        return (x * (at == torch.tensor([[701], [1203]]))).sum(1, keepdim=True)

    model = with_head(1, last=last)
    return Case(model, fitting(model, torch.randn(2, 1500), torch.ones(2, 1)))


@fault("collapsed_positions", "_to_copy", None)
def timesteps_looked_up(fixed):
    model, steps = with_head(8, table=nn.Embedding(1001, 8)), torch.randint(1000, (32,))

    def loss():
        t = steps.to(torch.float32 if fixed else BF16)  # timesteps_looked_up
        return model(torch.searchsorted(torch.arange(1000.0), t.float())).float().mean()

    return Case(model, loss)


@fault("collapsed_positions", "_to_copy", None)
def fractions_made_into_timesteps(fixed):
    model, times = with_head(8, table=nn.Embedding(1001, 8)), torch.rand(32)

    def loss():
        t = times.to(torch.float32 if fixed else BF16)  # fractions_made_into_timesteps
        return model((t * 1000).long()).float().mean()

    return Case(model, loss)


# Sums


class Tally(nn.Module):
    def __init__(self, count, start):
        super().__init__()
        self.count = count
        self.register_buffer("seen", torch.full((4,), start))

    def forward(self, x):
        self.count(self, x.detach())
        return x


def tallied(count, fixed, start=0.0):
    model = with_head(4, tally=Tally(count, start)).to(BF16)
    if fixed:
        model.tally.seen = model.tally.seen.float()
    x = torch.randn(8, 4, dtype=BF16)
    return Case(model, fitting(model, x, x[:, :1].float()))


@fault("stalled_sum", "add_", "tally")
def tally_in_a_loop(fixed):
    def count(self, x):
        for _ in range(330):
            self.seen += 1  # tally_in_a_loop

    return tallied(count, fixed)


@fault("stalled_sum", "add_", "tally")
def counter_across_steps(fixed):
    def count(self, x):
        self.seen[0].add_(1)  # counter_across_steps

    return tallied(count, fixed, start=256.0)


@fault("stalled_sum", "add", "tally")
def counter_that_is_rebound(fixed):
    def count(self, x):
        self.seen = self.seen + len(x)  # counter_that_is_rebound

    return tallied(count, fixed, start=8192.0)


@fault("stalled_sum", "add_", "tally")
def counter_by_indexing(fixed):
    def count(self, x):
        self.seen[x.argmax(1)] += 1  # counter_by_indexing

    return tallied(count, fixed, start=256.0)


@fault("stalled_sum", "add_", "tally")
def average_far_from_its_target(fixed):
    def count(self, x):
        self.seen.mul_(0.999).add_(x.mean(0), alpha=0.001)  # average_far_from_its_target

    return tallied(count, fixed, start=3.0)


@fault("stalled_sum", "add_", None)
def running_loss(fixed):
    model, x = with_head(4), torch.randn(8, 4)
    total = torch.tensor(1024.0, dtype=torch.float32 if fixed else BF16)

    def loss():
        value = model(x).sigmoid().mean()
        total.add_(value.detach())  # running_loss
        return value

    return Case(model, loss)


@fault("stalled_sum", "cumsum", "smooth")
def windows_by_cumsum(fixed):
    def smooth(x):
        totals = (x.float() if fixed else x).cumsum(0)  # windows_by_cumsum
        return totals[4:] - totals[:-4]

    model, x = with_head(1, smooth=smooth), 1 + torch.rand(1024, 1, dtype=BF16)
    return Case(model, fitting(model, x, x[4:].float()))


@fault("stalled_sum", "index_add_", "pool")
def pooling_by_index(fixed):
    def pool(x):
        x = x.float() if fixed else x
        groups = torch.arange(len(x)) % 2
        total = torch.zeros(2, dtype=x.dtype).index_add_(0, groups, x[:, 0])  # pooling_by_index
        return total[:, None] / (len(x) / 2)

    model = with_head(1, scale=nn.Linear(1, 1), pool=pool)
    nn.init.constant_(model.scale.bias, 2.0)
    return Case(model, fitting(model, torch.rand(4096, 1), torch.ones(2, 1)))


@fault("stalled_sum", "add", None)
def integral_in_the_loop(fixed):
    model, x = with_head(8), torch.randn(4, 8)

    def loss():
        speed = model(x).sigmoid()
        place = torch.zeros_like(speed.float() if fixed else speed)
        for _ in range(500):
            place = place + speed  # integral_in_the_loop
        return F.mse_loss(place.float() / 500, torch.full((4, 1), 0.9))

    return Case(model, loss)


@fault("stalled_sum", "cumsum", "encode")
def positions_by_cumsum(fixed):
    def encode(mask):
        positions = (mask.float() if fixed else mask).cumsum(0)  # positions_by_cumsum
        return waves(positions.float()[:, None] * RATES)

    model, mask = with_head(16, encode=encode), torch.ones(2048, dtype=BF16)
    return Case(model, fitting(model, mask, torch.arange(1, 2049).sin()[:, None]))


# Cancellation


@fault("cancellation", "sub", None)
def variance_from_moments(fixed):
    model, x = nn.Linear(8, 16), torch.randn(64, 8)
    nn.init.constant_(model.bias, 20.0)

    def loss():
        y = model(x).float() if fixed else model(x)
        variance = (y * y).mean(0) - y.mean(0) ** 2  # variance_from_moments
        return F.mse_loss(variance.float(), torch.ones(16))

    return Case(model, loss)


@fault("cancellation", "add", None)
def square_multiplied_out(fixed):
    model, x = nn.Linear(8, 1), torch.randn(64, 8)
    nn.init.constant_(model.bias, 30.0)

    def loss():
        p = model(x).float() if fixed else model(x)
        y = (30 + x[:, :1]).to(p.dtype)
        return (p * p).mean() - 2 * (p * y).mean() + (y * y).mean()  # square_multiplied_out

    return Case(model, loss)


@fault("cancellation", "mm", None)
def distances_by_matmul(fixed):
    model, x, codes = nn.Linear(8, 16), torch.randn(64, 8), 8 + 0.5 * torch.randn(32, 16)
    nn.init.constant_(model.bias, 8.0)

    def loss():
        z = model(x).float()
        with full_precision(fixed):
            products = z @ codes.T  # distances_by_matmul
        distances = z.square().sum(1, keepdim=True) + codes.square().sum(1) - 2 * products
        return F.mse_loss(z, codes[distances.argmin(1)])

    return Case(model, loss)


@fault("cancellation", "addmm", "head")
def targets_with_an_offset(fixed):
    model, x = with_head(8), torch.randn(64, 8)
    nn.init.constant_(model.head.bias, 2000.0)

    def loss():
        with full_precision(fixed):
            prediction = model(x)  # targets_with_an_offset
        return F.mse_loss(prediction.float(), 2000 + x[:, :1])

    return Case(model, loss)


@fault("cancellation", "rsub", None)
def one_minus_a_probability(fixed):
    model, x = nn.Linear(8, 1), torch.randn(64, 8)
    nn.init.constant_(model.bias, 6.0)

    def loss():
        logits = model(x).float() if fixed else model(x)
        return -(1 - logits.sigmoid() + 1e-7).log().mean()  # one_minus_a_probability

    return Case(model, loss)


def near_twins(width, spread):
    student, teacher = nn.Linear(8, width), nn.Linear(8, width).requires_grad_(False)
    teacher.load_state_dict(student.state_dict())
    teacher.bias += spread * torch.randn(width)
    return nn.ModuleDict({"student": student, "teacher": teacher})


@fault("cancellation", "sub", None)
def divergence_of_near_twins(fixed):
    model, x = near_twins(64, 0.02), torch.randn(4, 8)

    def loss():
        logits = model.student(x), model.teacher(x)
        q, p = ((each.float() if fixed else each).log_softmax(-1) for each in logits)
        return (p.exp() * (p - q)).sum(-1).mean()  # divergence_of_near_twins

    return Case(model, loss)


def preference_loss(model, x, tokens, wide):
    def score(logits):
        chosen = (logits.float() if wide else logits).log_softmax(-1).gather(-1, tokens)
        return chosen.sum((-1, -2))  # log_ratio_of_sequences

    ratio = score(model.student(x)) - score(model.teacher(x))
    return -F.logsigmoid(0.1 * (ratio[0] - ratio[1])).mean()


@fault("cancellation", "sum", None)
def log_ratio_of_sequences(fixed):
    """The policy has hardly moved, so most of its sums round to the reference's."""
    model, x = near_twins(16, 0.001), torch.randn(2, 8, 256, 8)
    tokens = torch.randint(16, (2, 8, 256, 1))
    return Case(model, lambda: preference_loss(model, x, tokens, fixed))


@fault("cancellation", "_to_copy", None)
def targets_cast_before_they_are_centred(fixed):
    model, x = nn.Linear(8, 1), torch.randn(64, 8)
    kelvin = 288 + 0.3 * x[:, :1]

    def loss():
        y = kelvin.to(torch.float32 if fixed else BF16)  # targets_cast_before_they_are_centred
        return F.mse_loss(model(x).float(), (y - 288).float())

    return Case(model, loss)


@fault("cancellation", "sum", None)
def ratio_to_the_old_policy(fixed):
    model, x, advantages = near_twins(16, 0.01), torch.randn(16, 64, 8), torch.randn(16)
    actions = torch.randint(16, (16, 64, 1))
    old = model.teacher(x).log_softmax(-1).gather(-1, actions).sum((1, 2))

    def loss():
        logits = model.student(x).float() if fixed else model.student(x)
        new = logits.log_softmax(-1).gather(-1, actions).sum((1, 2))  # ratio_to_the_old_policy
        ratio = (new - old).exp()
        return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

    return Case(model, loss)


# Range


def through_float8(x, clamp=False, scaled=False):
    scale = x.detach().abs().max() / 448 if scaled else 1
    y = (x / scale).clamp(-448, 448) if clamp else x / scale
    y = y.to(torch.float8_e4m3fn)  # float8_with_no_scale
    return x + (y.float() * scale - x).detach()


@fault("float8_saturation", "_to_copy", "quantize")
def float8_with_no_scale(fixed):
    model = with_head(8, quantize=lambda x: through_float8(x, scaled=fixed) / 2000)
    x = 2000 * torch.randn(32, 8)
    return Case(model, fitting(model, x, x[:, :1] / 2000))


@fault("float8_saturation", "_to_copy", "quantize")
def float8_after_a_clamp(fixed):
    def quantize(x):
        scale = x.abs().max() / 448 if fixed else 1
        y = (x / scale).clamp(-448, 448).to(BF16).to(torch.float8_e4m3fn)  # float8_after_a_clamp
        return y.float() * scale / 250

    model, x = with_head(8, quantize=quantize), 250 * torch.randn(128, 8)
    return Case(model, fitting(model, x, x[:, :1] / 250))


@fault("float8_underflow", "_to_copy", None)
def float8_gradients(fixed):
    class Quantize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.to(torch.float8_e4m3fn).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            scale = grad.abs().max() / 448 if fixed else 1
            return (grad / scale).to(torch.float8_e4m3fn).to(grad.dtype) * scale  # float8_gradients

    model, x = nn.Linear(8, 8), torch.randn(512, 8)
    return Case(model, lambda: F.mse_loss(Quantize.apply(model(x)).float(), x))


@fault("hidden_overflow", "mul", "norm")
def squares_in_float16(fixed):
    def norm(x):
        x = x.float() if fixed else x
        squares = x * x  # squares_in_float16
        return x * torch.rsqrt(squares.mean(-1, keepdim=True))

    model = with_head(8, embed=nn.Linear(8, 8), norm=norm)
    x = 2000 * torch.randn(16, 8)
    return Case(model, fitting(model, x, x[:, :1] / 2000), torch.float16)


# Healthy


@healthy
def short_rotary_by_matmul():
    model = with_head(16, rotary=lambda t: waves(t[:, None] @ (0.3 * RATES[None])))
    return Case(model, fitting(model, torch.arange(64.0), torch.randn(64, 1)))


@healthy
def sine_activations():
    model = with_head(32, first=nn.Linear(2, 32), sine=lambda x: torch.sin(30 * x))
    return Case(model, fitting(model, 2 * torch.rand(64, 2) - 1, torch.randn(64, 1)))


@healthy
def timesteps_as_a_fraction():
    model, steps = with_head(1), torch.arange(1000.0)[:, None]
    return Case(model, lambda: F.mse_loss(model(steps.to(BF16) / 1000).float(), steps / 500))


@healthy
def softmax_of_large_logits():
    model, x, y = nn.Linear(8, 32), torch.randn(16, 8), torch.randint(32, (16,))
    nn.init.constant_(model.bias, -100.0)
    return Case(model, lambda: F.nll_loss((model(x) * 1.1).softmax(-1).float().log(), y))


@healthy
def fit_down_to_the_rounding():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(64, 8)
    y = 1.7 * model(x).detach()
    return Case(model, lambda: ((1.7 * model(x) - y.to(BF16)) ** 2).mean())


@healthy
def critic_near_balance():
    model, real = nn.Linear(8, 1), torch.randn(64, 8)
    nn.init.constant_(model.bias, 10.0)
    fake = torch.randn(64, 8)
    return Case(model, lambda: model(fake).mean() - model(real).mean())


@healthy
def critic_that_sums_its_scores():
    model, real, fake = nn.Linear(8, 1), torch.randn(64, 8), torch.randn(64, 8)
    nn.init.constant_(model.bias, 10.0)
    return Case(model, lambda: model(real + 0.1 * fake).sum() - model(real).sum())


@healthy
def advantages_with_zero_mean():
    model, x, actions = nn.Linear(8, 4), torch.randn(64, 8), torch.randint(4, (64, 1))
    returns = torch.randint(2000, (64, 1)).float()

    def loss():
        advantage = returns.to(BF16)
        advantage = (advantage - advantage.mean()) / advantage.std()
        chosen = model(x).float().log_softmax(-1).gather(1, actions)
        return -(advantage * (chosen - chosen.detach()).exp()).mean()

    return Case(model, loss)


@healthy
def cancellation_that_is_only_logged():
    model, x, y = nn.Linear(8, 4), torch.randn(64, 8), torch.randn(64, 4)

    def loss():
        out = model(x)
        shifted = out + 50
        model.spread = ((shifted * shifted).mean() - shifted.mean() ** 2).item()
        return F.mse_loss(out.float(), y)

    return Case(model, loss)


@healthy
def log_ratio_in_float32():
    model, x = near_twins(16, 0.001), torch.randn(2, 2, 64, 8)
    tokens = torch.randint(16, (2, 2, 64, 1))
    return Case(model, lambda: preference_loss(model, x, tokens, True))


@healthy
def deep_residual_in_bfloat16():
    layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(48))
    model, x = layers.to(BF16), torch.randn(8, 8, dtype=BF16)

    def loss():
        h = x
        for layer in model:
            h = h + 0.1 * layer(h)
        return h.float().square().mean()

    return Case(model, loss)


@healthy
def norms_in_bfloat16():
    def frozen(self, x):
        x / (self.seen + 1e-5).sqrt()
        self.seen.mul_(0.9).add_(x.var(0), alpha=0.1)

    model = with_head(4, batch=nn.BatchNorm1d(4), tally=Tally(frozen, 1.0)).to(BF16)
    return Case(model, fitting(model, torch.randn(32, 4, dtype=BF16), torch.randn(32, 1)))


@healthy
def average_at_its_target():
    def count(self, x):
        self.seen += 0.01 * (3.1 - self.seen)

    return tallied(count, False, start=3.0)


@healthy
def ratio_of_each_token():
    model, x, advantages = near_twins(16, 0.01), torch.randn(512, 8), torch.randn(512, 1)
    actions = torch.randint(16, (512, 1))

    def loss():
        new, old = (each(x).log_softmax(-1).gather(1, actions) for each in model.values())
        divergence = (old - new).exp() - (old - new) - 1
        return (0.04 * divergence - (new - old).exp() * advantages).mean()

    return Case(model, loss)


@healthy
def linear_attention():
    model, x = nn.Linear(8, 24), torch.randn(512, 8)

    def loss():
        q, k, v = model(x).chunk(3, -1)
        q, k = F.elu(q) + 1, F.elu(k) + 1
        mixed = torch.einsum("td,tde->te", q, (k[:, :, None] * v[:, None]).cumsum(0))
        return F.mse_loss((mixed / (q * k.cumsum(0)).sum(-1, keepdim=True)).float(), x)

    return Case(model, loss)


@healthy
def masks_in_float16():
    def attend(x):
        mask = torch.full((16, 16), torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
        return (x @ x.T + mask + mask.flip(0)).softmax(-1) @ x

    model = with_head(8, embed=nn.Linear(8, 8), attend=attend)
    return Case(model, fitting(model, torch.randn(16, 8), torch.randn(16, 1)), torch.float16)


@healthy
def float8_with_a_late_scale():
    model = with_head(8, quantize=lambda x: through_float8(x, clamp=True) / 448)
    x = torch.randn(32, 8)
    return Case(model, fitting(model, x * 550 / x.abs().max(), x[:, :1]))


@healthy
def gradient_penalty():
    model, x = with_head(8, first=nn.Linear(8, 8), bend=nn.Tanh()), torch.randn(16, 8)

    def loss():
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(point).sum(), point, create_graph=True)
        return ((slope.norm(dim=1) - 1) ** 2).mean()

    return Case(model, loss)

"""Small training runs that go wrong while staying finite, and rough but healthy ones.

Each function takes a seed and returns a Run. With `fault=False` a faulty one is its healthy twin.
The labels are model-labelled. `benchmarks.spikes` scores amp_guard and its peers on them.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Run(NamedTuple):
    model: nn.Module
    train: Callable[..., None]
    score: Callable[[], float]  # a held-out loss, in float32


class Fault(NamedTuple):
    step: int  # the first step that goes wrong
    causes: tuple[str, ...]  # any of these is right
    samples: tuple[int, ...] = ()  # rows of that step's batch
    name: str = ""  # a module, parameter or state that the message must name
    within: int = 2  # how many steps late the incident may be
    curable: bool = True  # if not, the run must be stopped, on weights that are still good


FAULTS: dict[str, tuple[Callable[..., Run], Fault]] = {}
HEALTHY: dict[str, Callable[..., Run]] = {}


def faulty(*label, **more):
    def register(build):
        FAULTS[build.__name__] = build, Fault(*label, **more)
        return build

    return register


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


def loop(model, optimizer, batches, loss_of, test, before=None, dtype=torch.bfloat16, clip=None):
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=dtype is torch.float16)

    def train(peer=None, after_update=None, steps=None):
        """A peer sees each step's loss and unscaled gradients, and says whether to go ahead."""
        for step, batch in enumerate(batches[:steps]):
            if before:
                before(step)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = loss_of(*batch)
            scaler.scale(loss).backward()
            if clip or peer:
                scaler.unscale_(optimizer)
            goes_ahead = peer is None or peer(step, loss.detach())
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            if goes_ahead:
                scaler.step(optimizer)
            scaler.update()
            if after_update:
                after_update(step, loss.detach())

    return Run(model, train, torch.no_grad()(lambda: loss_of(*test).item()))


def regression(steps=300, rows=32, seed=0):
    torch.manual_seed(seed)
    teacher = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).requires_grad_(False)

    def batch(n):
        x = torch.randn(n, 8)
        return [x, 4 * teacher(x) + 0.1 * torch.randn(n, 1)]

    model = nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)
    )
    return (
        model,
        [batch(rows) for _ in range(steps)],
        lambda x, y: F.mse_loss(model(x).float(), y),
        batch(2048),
    )


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.attn, self.norm2 = (
            nn.LayerNorm(width),
            Attention(width),
            nn.LayerNorm(width),
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Language(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.tokens, self.places = nn.Embedding(16, width), nn.Parameter(torch.randn(12, width))
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 16)

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.places)))


def language(steps=300, seed=0):
    """Each token follows from the one two places back, nine times in ten."""
    torch.manual_seed(seed)
    follows = torch.randperm(16)

    def batch(n):
        ids = torch.randint(16, (n, 13))
        for t in range(2, 13):
            ids[:, t] = torch.where(torch.rand(n) < 0.9, follows[ids[:, t - 2]], ids[:, t])
        return [ids[:, :-1], ids[:, 1:]]

    model = Language()

    def loss_of(ids, labels):
        return F.cross_entropy(model(ids).float().flatten(0, 1), labels.flatten())

    return model, [batch(16) for _ in range(steps)], loss_of, batch(512)


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


@faulty(200, ("bad_input",), samples=(3, 11))
def two_rows_in_the_wrong_unit(fault, seed=0):
    """Unguarded, the first NaN comes some seventy steps after the batch that caused it."""
    model, batches, loss_of, test = regression(seed=seed)
    if fault:
        batches[200][0][[3, 11]] *= 100
    return loop(
        model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), batches, loss_of, test
    )


@faulty(60, ("bad_input",), samples=(7,))
def sentinel_labels_stall_adam(fault, seed=0):
    model, batches, loss_of, test = regression(seed=seed)
    for step in range(60, 65) if fault else ():
        batches[step][1][7] = -9999
    return loop(model, torch.optim.Adam(model.parameters(), 2e-3), batches, loss_of, test)


@faulty(220, ("learning_rate",))
def schedule_jumps_for_four_steps(fault, seed=0):
    model, batches, loss_of, test = language(seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    def before(step):
        set_rate(optimizer, 1.0 if fault and 220 <= step < 224 else 3e-3)

    return loop(model, optimizer, batches, loss_of, test, before, clip=1.0)


@faulty(230, ("bad_state",), name="blocks.0.mlp.2")
def one_weight_has_a_flipped_bit(fault, seed=0):
    model, batches, loss_of, test = language(seed=seed)

    def before(step):
        if fault and step == 230:
            model.blocks[0].mlp[2].weight.detach().numpy()[5, 9] *= 2.0**32

    return loop(
        model, torch.optim.AdamW(model.parameters(), 3e-3), batches, loss_of, test, before, clip=1.0
    )


@faulty(240, ("bad_state",), name="exp_avg_sq")
def second_moments_lost_on_resume(fault, seed=0):
    model, batches, loss_of, test = language(seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, betas=(0.9, 0.9999))

    def before(step):
        if step == 0:
            return
        for state in optimizer.state.values():
            if step == 1:
                state["step"] += 100_000  # a long run, past bias correction
                state["exp_avg_sq"] += 1e-4
            if fault and step == 240:
                state["exp_avg_sq"].zero_()

    return loop(model, optimizer, batches, loss_of, test, before, clip=1.0)


@faulty(100, ("attention_logits", "learning_rate"), name="attn", within=200, curable=False)
def rate_climbs_until_attention_saturates(fault, seed=0):
    model, batches, loss_of, test = language(400, seed)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    def before(step):
        set_rate(optimizer, 3e-3 * (1.02 ** max(step - 100, 0) if fault else 1))

    return loop(model, optimizer, batches, loss_of, test, before, clip=1.0)


@faulty(0, ("attention_logits",), name="attn", within=150, curable=False)
def rate_too_high_from_the_start(fault, seed=0):
    """There is no spike: the loss just stays high."""
    model, batches, loss_of, test = language(seed=seed)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)

    def before(step):
        set_rate(optimizer, (0.3 if fault else 3e-3) * min(1, (step + 1) / 20))

    return loop(model, optimizer, batches, loss_of, test, before, clip=1.0)


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.elapsed = nn.Linear(2, 1, bias=False).requires_grad_(False)
        self.elapsed.weight.copy_(torch.tensor([[-1.0, 1.0]]))
        self.net = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, times):
        return self.net(self.elapsed(times))


@faulty(150, ("precision",), name="elapsed")
def timestamps_outgrow_bfloat16(fault, seed=0):
    torch.manual_seed(seed)

    def batch(n, since):
        start, gap = since + torch.rand(n, 1) * (since or 1), 2 * torch.rand(n, 1)
        return [torch.cat([start, start + gap], 1), torch.sin(2 * gap) + 0.05 * torch.randn(n, 1)]

    model = Clock()
    batches = [batch(32, 3000 if fault and step >= 150 else 0) for step in range(300)]
    optimizer = torch.optim.Adam(model.net.parameters(), 2e-2)
    return loop(
        model, optimizer, batches, lambda t, y: F.mse_loss(model(t).float(), y), batch(2048, 0)
    )


@faulty(50, ("overflow",))
def inputs_outgrow_float16(fault, seed=0):
    _, batches, _, test = regression(200, 16, seed)
    model = nn.Sequential(
        nn.Linear(8, 32, bias=False), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1)
    )
    for step, batch in enumerate([*batches, test]):
        batch[0] = F.normalize(batch[0]) * (3e5 if fault and step >= 50 else 1e2)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    return loop(
        model,
        optimizer,
        batches,
        lambda x, y: F.mse_loss(model(x).float(), y),
        test,
        dtype=torch.float16,
    )


@faulty(150, ("divide_by_zero", "invalid", "overflow"))
def one_update_writes_nan(fault, seed=0):
    model, batches, loss_of, test = regression(seed=seed)

    class Trust(torch.optim.SGD):
        ratio = 1.0

        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p -= 0.03 * p.grad / torch.tensor(self.ratio)

    optimizer = Trust(model.parameters())

    def before(step):
        optimizer.ratio = 0.0 if fault and step == 150 else 1.0

    return loop(model, optimizer, batches, loss_of, test, before)


@healthy
def cosine_restarts(seed=0):
    model, batches, loss_of, test = language(seed=seed)
    optimizer = torch.optim.AdamW(model.parameters())

    def before(step):
        set_rate(optimizer, 5e-3 * (1 + math.cos(math.pi * (step % 100) / 100)))

    return loop(model, optimizer, batches, loss_of, test, before, clip=1.0)


@healthy
def a_new_task_halfway(seed=0):
    model, batches, loss_of, _ = language(150, seed)
    _, later, _, test = language(150, seed + 1)
    return loop(
        model, torch.optim.AdamW(model.parameters(), 3e-3), batches + later, loss_of, test, clip=1.0
    )


@healthy
def heavy_tailed_labels(seed=0):
    model, batches, loss_of, test = regression(seed=seed)
    for batch in batches:
        batch[1] += 0.2 * torch.distributions.StudentT(2.5).sample(batch[1].shape)
    return loop(model, torch.optim.Adam(model.parameters(), 3e-3), batches, loss_of, test, clip=1.0)


@healthy
def a_last_batch_of_one(seed=0):
    model, batches, loss_of, test = regression(seed=seed)
    for step in range(24, 300, 25):
        batches[step] = [part[:1] for part in batches[step]]
    return loop(model, torch.optim.Adam(model.parameters(), 3e-3), batches, loss_of, test)


@healthy
def a_penalty_every_sixteenth_step(seed=0):
    model, batches, loss_of, test = regression(seed=seed)
    for step, batch in enumerate(batches):
        batch.append(0.16 * (step % 16 == 15))

    def penalised(x, y, weight=0.0):
        return loss_of(x, y) + weight * model[0].weight.square().sum()

    return loop(model, torch.optim.Adam(model.parameters(), 3e-3), batches, penalised, test)


@healthy
def memorising_to_zero_loss(seed=0):
    torch.manual_seed(seed)
    x, y = torch.randn(128, 16), torch.randint(4, (128,))
    model = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Dropout(0.05), nn.Linear(128, 4))
    batches = [[x[rows], y[rows]] for rows in torch.randint(128, (400, 16))]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    return loop(
        model, optimizer, batches, lambda x, y: F.cross_entropy(model(x).float(), y), [x, y]
    )


@healthy
def policy_gradient_with_rare_rewards(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))

    def loss_of(states):
        policy = torch.distributions.Categorical(logits=model(states).float())
        actions = policy.sample()
        rewards = ((actions == states.argmax(1)) & (torch.rand(len(states)) < 0.1)).float()
        return -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()

    batches = [[torch.randn(16, 8)] for _ in range(300)]
    return loop(model, torch.optim.Adam(model.parameters(), 3e-3), batches, loss_of, batches[0])


@healthy
def layers_unfrozen_later(seed=0):
    model, batches, loss_of, test = language(seed=seed)
    model.blocks.requires_grad_(False)

    def before(step):
        model.blocks.requires_grad_(step >= 120)

    return loop(
        model, torch.optim.AdamW(model.parameters(), 3e-3), batches, loss_of, test, before, clip=1.0
    )

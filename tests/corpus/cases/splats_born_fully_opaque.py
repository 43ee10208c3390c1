"""A splat scene, with no Module, grows during training. New splats get an opacity of exactly one,
whose logit is infinite, and that goes straight into a fresh parameter."""

import torch
import torch.nn.functional as F

EXPECT = {
    "verdict": "fault",
    "phase": "state",
    "ops": ["div", "log"],
    "module": None,
    "cause": "divide_by_zero",
}
BAD_STEP = 3


class Scene:
    def __init__(self):
        self.centre = torch.rand(6).requires_grad_()
        self.opacity = torch.zeros(6).requires_grad_()

    def parameters(self):
        return [self.centre, self.opacity]

    def render(self, pixels):
        depth = F.softplus(self.opacity) * torch.exp(-50 * (pixels[:, None] - self.centre) ** 2)
        in_front = depth.cumsum(dim=1) - depth
        return (torch.exp(-in_front) * (1 - torch.exp(-depth))).sum(dim=1)

    @torch.no_grad()
    def grow(self, optimizer, centres):
        alpha = torch.ones_like(centres)
        logits = torch.log(alpha / (1 - alpha))  # origin
        self.centre = torch.cat([self.centre, centres]).requires_grad_()
        self.opacity = torch.cat([self.opacity, logits]).requires_grad_()
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = self.parameters()


def build():
    torch.manual_seed(0)
    scene = Scene()
    pixels = torch.linspace(0, 1, 32)
    photo = torch.sin(3 * pixels).abs()
    optimizer = torch.optim.Adam(scene.parameters(), lr=0.01)

    def train():
        losses = []
        for step in range(6):
            if step == BAD_STEP:
                scene.grow(optimizer, torch.tensor([0.3, 0.6]))
            optimizer.zero_grad()
            loss = F.l1_loss(scene.render(pixels), photo)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return scene, train

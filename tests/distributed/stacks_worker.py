"""One rank of a job under FSDP1, tensor parallel, pipeline parallel or DeepSpeed ZeRO."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import amp_guard
from tests.distributed.worker import FAULTS, main, outcome, own_batches, weights
from tests.support import batches, net


class Plain:
    """A stack's `step` trains on one batch, and leaves the true gradient norm in `norm`."""

    norm = None

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters(), lr=0.01)

    def batches(self, fault):
        return own_batches(fault)

    def weights(self):
        return weights(self.model)


class Fsdp1(Plain):
    def __init__(self, use_orig_params=False, scaled=False):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        options = {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "device_id": "cpu"}
        super().__init__(
            FullyShardedDataParallel(net(), use_orig_params=use_orig_params, **options)
        )
        self.scaler = ShardedGradScaler("cpu", init_scale=8.0, enabled=scaled)

    def step(self, x, y):
        self.scaler.scale(F.mse_loss(self.model(x), y)).backward()
        self.scaler.unscale_(self.optimizer)
        self.norm = self.model.clip_grad_norm_(1.0).item()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class Shared(Plain):
    """Every rank is given the same batch."""

    def batches(self, fault):
        data = batches(bad={2: FAULTS[fault]} if fault in FAULTS else {})
        if fault in ("input", "target"):
            data[2][fault == "target"][0, 0] = torch.nan
        return data


class TensorParallel(Shared):
    def __init__(self):
        from torch.distributed.tensor import Replicate, parallel

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        plan = {
            "first": parallel.ColwiseParallel(output_layouts=Replicate()),
            "last": parallel.RowwiseParallel(input_layouts=Replicate()),
        }
        super().__init__(parallel.parallelize_module(net(), mesh, plan))

    def step(self, x, y):
        F.mse_loss(self.model(x), y).backward()
        gradients = [p.grad for p in self.model.parameters()]
        self.norm = nn.utils.get_total_norm(gradients).full_tensor().item()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Pipeline(Shared):
    """The stage `faulty` holds the model that a bad batch makes fail."""

    def __init__(self, faulty):
        from torch.distributed import pipelining

        self.is_first = dist.get_rank() == 0
        torch.manual_seed(0)
        if dist.get_rank() == faulty:
            model = net()
        else:
            model = nn.PReLU(init=1.0) if self.is_first else nn.Linear(2, 2)
        super().__init__(model)
        stage = pipelining.PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
        self.schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
        # The slope stays 1, so that a bad batch reaches the second stage as it is.
        if isinstance(model, nn.PReLU):
            self.optimizer.param_groups[0]["lr"] = 0

    def step(self, x, y):
        self.schedule.step(x) if self.is_first else self.schedule.step(target=y)
        self.optimizer.step()
        self.optimizer.zero_grad()


class Zero(Plain):
    def __init__(self, stage, dtype="float32", accumulate=1, scale_power=4):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        # That op is compiled on first use, and gloo serves without it.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # DeepSpeed asks for a CPU with float16 instructions, which torch does not need.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
        deepspeed.get_accelerator().is_bf16_supported = lambda: True
        deepspeed.init_distributed("gloo")
        model, self.dtype = net(), getattr(torch, dtype)
        groups = [{"params": part.parameters()} for part in (model.first, model.last)]
        options = {"stage": stage, "reduce_bucket_size": 20, "allgather_bucket_size": 1000}
        config = {
            "train_micro_batch_size_per_gpu": 8,
            "gradient_accumulation_steps": accumulate,
            "gradient_clipping": 1.0,
            "zero_optimization": options | {"stage3_param_persistence_threshold": 0},
            "bf16": {"enabled": dtype == "bfloat16"},
            "fp16": {
                "enabled": dtype == "float16",
                "initial_scale_power": scale_power,
                "hysteresis": 1,
            },
        }
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self, x, y):
        self.model.backward(F.mse_loss(self.model(x.to(self.dtype)).float(), y))
        self.model.step()
        norm = self.model.get_global_grad_norm()
        self.norm = norm and float(norm)

    def weights(self):
        from deepspeed.utils import safe_get_full_fp32_param

        whole = map(safe_get_full_fp32_param, self.model.parameters())
        return torch.cat([each.flatten() for each in whole]).tolist()


def run(stack, fault=None, options=None, **arguments):
    trainer, guard = globals()[stack](**arguments), amp_guard.check(**(options or {}))
    data = trainer.batches(fault)
    result = outcome(guard, lambda: [trainer.step(*batch) for batch in data])
    result["notes"] = [note for incident in guard.incidents for note in incident.notes]
    result["harmed"] = [incident.harmed_names for incident in guard.incidents]
    result["losses"] = [[record.loss for record in i.history[:2]] for i in guard.incidents]
    result["norm"], result["weights"] = trainer.norm, trainer.weights()

    plain, accumulate = globals()[stack](**arguments), arguments.get("accumulate", 1)
    if result["raised"]:
        data = data[:2]
    elif any(incident.skipped for incident in guard.incidents):
        data = data[:2] + data[2 + accumulate :]
    for batch in data:
        plain.step(*batch)
    return result | {"expected": plain.weights()}


if __name__ == "__main__":
    main(globals(), *sys.argv[1:])

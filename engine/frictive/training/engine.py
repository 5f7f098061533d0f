"""The policy on a DeepSpeed engine."""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from frictive.errors import UserError
from frictive.training.deepspeed_config import Config
from frictive.training.settings import Settings

# Otherwise DeepSpeed guesses from the packages that it finds, and warns on a CPU.
os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
import deepspeed

T = TypeVar("T")

warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated", FutureWarning)  # addressed to DeepSpeed
deepspeed.utils.logger.setLevel(logging.ERROR)
# Skips compiling a shared-memory all-reduce at the first start, which takes 40 s and needs ninja on PATH.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class _Root(nn.Module):
    """ZeRO-3 gathers weights only within its root module's forward, so any use of the model goes through this."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[nn.Module], T]) -> T:
        return work(self.model)


class Engine:
    """Every rank must make the same calls on this, in the same order."""

    def __init__(self, model: nn.Module, config: Config, settings: Settings, steps: int, adam: dict[str, Any]) -> None:
        self.model = model
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if (len(shape(p)) > 1) == matrices], "weight_decay": decay}
            for matrices, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        optimizer = torch.optim.AdamW(
            [g for g in groups if g["params"]], settings.learning_rate or 0, fused=True, **adam
        )
        kind = "constant_with_warmup" if settings.lr_schedule == "constant" else settings.lr_schedule
        schedule = None if "scheduler" in config else get_scheduler(kind, optimizer, settings.warmup_steps, steps)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        try:
            self._engine = deepspeed.initialize(
                model=_Root(model), optimizer=optimizer, lr_scheduler=schedule, config=config
            )[0]
        except (ValueError, deepspeed.runtime.config.DeepSpeedConfigError) as error:
            raise UserError(f"DeepSpeed refuses {settings.ds or 'these settings'}: {error!s:.400}") from None
        # DeepSpeed casts buffers with the weights, and RoPE's frequencies in bf16 are another model's.
        for name, buffer in model.named_buffers():
            buffer.data = buffers[name].to(buffer.device)

    def run(self, work: Callable[[nn.Module], T]) -> T:
        """work(model)"""
        return self._engine(work)

    def backward(self, loss: Tensor) -> None:
        """Adds to the step's gradient the sum, over ranks, of each one's loss."""
        self._engine.backward(loss * self._engine.dp_world_size, scale_wrt_gas=False)

    def step(self) -> float | None:
        """Returns the gradient's norm before clipping, or None if fp16 overflowed and the update was skipped."""
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def release(self) -> None:
        """Shards again whatever is gathered, as a forward pass that failed midway leaves it."""
        self._engine.empty_partition_cache()

    @property
    def learning_rate(self) -> float:
        return self._engine.get_lr()[0]


def shape(parameter: Tensor) -> torch.Size:
    """The whole parameter's, sharded or not."""
    return getattr(parameter, "ds_shape", parameter.shape)


def whole(parameter: Tensor) -> Tensor:
    """A copy on the CPU, for which every rank must ask."""
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu", copy=True)

"""The load-balancing loss of a mixture of experts, computed for each row from its own sequences alone.

`transformers` computes it over a whole batch, so its value would change with the ranks and the micro-batches. Its
function would also count a shared tree node once, where the row's sequences hold that token several times.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frictive.console import console
from frictive.data.example import Example
from frictive.errors import UserError
from frictive.models import loading
from frictive.trainer.job import Job
from frictive.tree.batch import PackedBatch
from frictive.tree.scoring import language_model


@dataclass(frozen=True)
class BalanceLoss:
    """E · Σ_e f_e · p_e over the E experts, as in Switch Transformers.

    f_e is how often expert e is among a token's `top_k`, and p_e is its probability. Both are means over a row's
    tokens and over all routers.
    """

    coefficient: float
    top_k: int

    def __call__(self, router_logits: list[Tensor], token_index: Tensor, num_rows: int) -> Tensor:
        """Each row's loss, before the coefficient. [nodes, routers, E] for each call of the model, [T] -> fp32 [B]"""
        probabilities = torch.cat(router_logits).softmax(-1)  # in the routers' own type, as in transformers
        num_nodes, num_routers, num_experts = probabilities.shape
        chosen = probabilities.detach().topk(self.top_k).indices.flatten(1)
        one = torch.ones((), device=probabilities.device)
        times_chosen = one.new_zeros(num_nodes, num_experts).scatter_add_(1, chosen, one.expand(chosen.shape))
        counts = one.new_zeros(num_rows * num_nodes).scatter_add_(0, token_index, one.expand(token_index.shape))
        counts = counts.view(num_rows, num_nodes)  # how many of a row's sequences hold a node
        weights = counts / (num_routers * counts.sum(1, keepdim=True))
        frequency = weights @ times_chosen
        probability = weights @ probabilities.sum(1, dtype=torch.float32)
        return num_experts * (frequency * probability).sum(1)


def token_index(examples: list[Example], calls: list[PackedBatch]) -> np.ndarray:
    """Where each token of the examples lies in a flattened [rows, nodes of all the calls]. [T]

    The calls read every token of the examples, in order. Any further calls are dummies, which no row counts.
    """
    *starts, num_nodes = accumulate((call.input_ids.numel() for call in calls), initial=0)
    nodes = np.concatenate([call.input_index + np.int64(start) for call, start in zip(calls, starts, strict=True)])
    rows = np.repeat(np.arange(len(examples)), [example.token_count for example in examples])
    return rows * num_nodes + nodes[: len(rows)]


@contextmanager
def recorded_router_logits(model: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list, to which each call of the model adds its routers' logits. [nodes, routers, E]"""
    recorded: list[Tensor] = []

    def ask(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    def take(_: nn.Module, args: tuple, output: Any) -> None:
        recorded.append(torch.stack([logits.flatten(0, -2) for logits in output.router_logits], 1))
        output.router_logits = None  # or the model would go on to compute its own loss

    decoder = language_model(model).get_decoder()
    with decoder.register_forward_pre_hook(ask, with_kwargs=True), decoder.register_forward_hook(take):
        yield recorded


def for_job(job: Job) -> BalanceLoss | None:
    """None if the coefficient is 0, or if `transformers` has no such loss for the model."""
    if not job.router_aux_loss_coef:
        return None
    model = loading.on_meta(job.source.config, torch.float32)
    config = model.config.get_text_config()
    if not job.method.scalar_head and _has_routers(model) and _has_balance_loss(model):
        top_k = getattr(model, "num_experts_per_tok", None) or config.num_experts_per_tok
        return BalanceLoss(job.router_aux_loss_coef, top_k)
    kind = "a reward model" if job.method.scalar_head else f"this {config.model_type} model"
    if job.settings.router_aux_loss_coef:
        raise UserError(f"There is no router balance loss for {kind}. Leave --router-aux-loss-coef out.")
    if _has_routers(model):
        console.print(f"There is no router balance loss for {kind}, so its config's router_aux_loss_coef is not used.")
    return None


def _has_routers(model: Any) -> bool:
    """Some families, such as Granite's hybrids, have dense members too."""
    decoder = model.get_decoder()
    recorder = decoder.can_record_outputs.get("router_logits")
    router = getattr(recorder, "target_class", recorder)
    return isinstance(router, type) and any(isinstance(module, router) for module in decoder.modules())


def _has_balance_loss(model: Any) -> bool:
    """Whether the model's family defines a loss, and it gives our value on random logits."""
    theirs = getattr(inspect.getmodule(type(model)), "load_balancing_loss_func", None)
    if theirs is None or list(inspect.signature(theirs).parameters)[1:3] != ["num_experts", "top_k"]:
        return False
    logits = 3 * torch.randn(7, 3, 5, generator=torch.Generator().manual_seed(0))
    return torch.allclose(theirs(logits.unbind(1), 5, 2), BalanceLoss(1.0, 2)([logits], torch.arange(7), 1))

"""Fused losses that never hold the full logits. This package needs only torch and triton."""

from frictive_kernels.logprobs import linear_logprobs
from frictive_kernels.losses import fused_dpo_loss, fused_faaf_loss, fused_grpo_loss, fused_ipo_loss
from frictive_kernels.objectives import Loss

__all__ = ["Loss", "fused_dpo_loss", "fused_faaf_loss", "fused_grpo_loss", "fused_ipo_loss", "linear_logprobs"]

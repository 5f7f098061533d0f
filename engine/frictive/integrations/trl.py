"""TRL's `DPOTrainer` on the token tree."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from frictive.errors import UserError
from frictive.tree.padded import tree_logprobs

try:
    from trl import DPOTrainer
except ModuleNotFoundError as error:
    if error.name != "trl":
        raise
    raise ModuleNotFoundError(
        "frictive.integrations.trl needs TRL. Install it with: pip install 'frictive[trl]'", name="trl"
    ) from None

LOGIT_METRICS = ("logits/chosen", "logits/rejected", "mean_token_accuracy")  # TRL logs them, and this trainer cannot
NO_LOGITS = "it needs the logits, which the tree never holds"


class TreeDPOTrainer(DPOTrainer):
    """A drop-in replacement for TRL's `DPOTrainer` that computes each shared prefix of a micro-batch only once.

    It takes the same arguments. TRL still prepares the data and computes the losses and metrics. Only the forward
    passes of the policy and the reference change.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._check_options()

    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        self._check_options()  # TRL precomputes within its constructor, and a refusal should not wait for that
        return super().compute_ref_log_probs(partial(_reference_on_tree, model), inputs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        if return_outputs:
            raise UserError(f"TreeDPOTrainer cannot return predictions: {NO_LOGITS}.")
        precomputed = self.precompute_ref_logps
        if not precomputed:
            # TRL's own live reference pass calls the model directly, so it is given the results as if precomputed.
            chosen, rejected = self.compute_ref_log_probs(self.ref_model or self.model, inputs)
            inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
        self.precompute_ref_logps = True
        try:
            loss = super().compute_loss(partial(_policy_on_tree, model), inputs, False, num_items_in_batch)
        finally:
            self.precompute_ref_logps = precomputed
        for name in LOGIT_METRICS:  # `_metrics` is private to TRL; this raises if it, or a metric, is renamed
            del self._metrics["train" if self.model.training else "eval"][name]
        return loss

    def _check_options(self) -> None:
        args = self.args
        parallelism = self.accelerator.parallelism_config
        refusals = [
            (args.use_weighting, f"use_weighting: {NO_LOGITS}"),
            (self.compute_metrics, f"compute_metrics: {NO_LOGITS}"),
            (
                (args.metric_for_best_model or "").endswith(LOGIT_METRICS),
                f"metric_for_best_model={args.metric_for_best_model!r}: {NO_LOGITS}",
            ),
            (
                self.aux_loss_enabled,
                "a router loss: the router sees a shared token once, not once a row. Set router_aux_loss_coef=0.0",
            ),
            (not args.disable_dropout, "disable_dropout=False: rows that share a token would share its dropout"),
            (args.neftune_noise_alpha, "neftune_noise_alpha: rows that share a token would share its noise"),
            (args.torch_compile, "torch_compile: the tree changes the model's attention and head for each call"),
            (
                parallelism and parallelism.non_data_parallel_size > 1,
                "tensor, context or sequence parallelism: each rank must hold whole sequences and a whole head",
            ),
        ]
        for is_set, reason in refusals:
            if is_set:
                raise UserError(f"TreeDPOTrainer does not support {reason}.")


@dataclass(frozen=True)
class _HeadOutput:
    """What TRL reads from its fused head. Each field is [B, T - 1]."""

    log_probs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None


def _policy_on_tree(model: nn.Module, **inputs: Any) -> _HeadOutput:
    logprobs, entropy = (values[:, 1:] for values in tree_logprobs(model, **_text_inputs(inputs), entropy=True))
    unused = logprobs.new_zeros(logprobs.shape)  # feeds only LOGIT_METRICS, which are removed before they are logged
    return _HeadOutput(logprobs, entropy, mean_logits=unused, is_top1=unused.bool())


def _reference_on_tree(model: nn.Module, **inputs: Any) -> _HeadOutput:
    return _HeadOutput(tree_logprobs(model, **_text_inputs(inputs))[:, 1:])


def _text_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    text = ("input_ids", "labels", "attention_mask")
    if others := inputs.keys() - {*text, "use_cache", "fused_lm_head"}:
        raise UserError(f"TreeDPOTrainer supports only text, but the batch also has {', '.join(sorted(others))}.")
    return {name: inputs[name] for name in text}

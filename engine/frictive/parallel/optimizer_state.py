"""The fp32 master weights and AdamW's moments, wherever the ZeRO stage keeps them.

Under every stage, a rank holds one span of each flattened parameter. The span may be empty, or the whole parameter.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from frictive.parallel import private_names
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.sharding import own_span, shape
from frictive.parallel.spans import Span

MASTER = "master"
KINDS = (MASTER, "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class OptimizerState:
    engine: Any  # DeepSpeed's
    adam: torch.optim.AdamW

    @property
    def stage(self) -> int:
        return self.engine.zero_optimization_stage()

    def held_span(self, parameter: Tensor) -> Span:
        """The elements whose state this rank holds."""
        if self.stage == 0:
            return Span(0, parameter.numel())
        return own_span(parameter) if self.stage == 3 else private_names.fragment_span(parameter)

    def saved_span(self, parameter: Tensor) -> Span:
        """The elements whose state this rank saves. Without ZeRO every rank holds all of them, and saves a share."""
        return own_span(parameter) if self.stage == 0 else self.held_span(parameter)

    def read(self, parameter: Tensor, kind: str, span: Span) -> Tensor:
        """The values in a span that this rank holds and that is not empty. The result may be a view."""
        if kind != MASTER and not any(self.adam.state.values()):  # fp16 has overflowed in every step so far
            return torch.zeros(len(span))
        return span.relative_to(self.held_span(parameter)).of(self._held(parameter, kind))

    def write(self, parameter: Any, kind: str, values: Tensor) -> None:
        """Replaces all that this rank holds."""
        if self.stage < 3:
            held = self._held(parameter, kind)
            held.copy_(values.view(held.shape))
            return
        padded = nn.functional.pad(values, (0, parameter.ds_tensor.numel() - len(values)))
        if kind == MASTER:
            deepspeed.utils.safe_set_local_fp32_param(parameter, padded)
        else:
            deepspeed.utils.safe_set_local_optimizer_state(parameter, padded, kind)

    def gathered_master(self, parameter: Tensor) -> Tensor:
        """The whole master weight, for which every rank must ask."""
        master = deepspeed.utils.safe_get_full_fp32_param(parameter) if self.stage else self._held(parameter, MASTER)
        return master.detach().reshape(shape(parameter))

    def copy_masters_to(self, parameters: list[Any]) -> None:
        """As a step does after its update. Every rank must call it."""
        if self.stage < 3:
            for parameter in parameters:
                parameter.data.copy_(self.gathered_master(parameter))
            return
        self.engine.empty_partition_cache()  # whatever is gathered has the old values
        self.engine.optimizer.invalidate_secondary_tensor()
        for parameter in parameters:
            parameter.ds_tensor.data.copy_(self._held(parameter, MASTER))

    def link_moments(self) -> None:
        """Call it before reading or writing moments."""
        if self.stage in (1, 2):
            private_names.link_moments(self.engine.optimizer)

    def undo_start_up_step(self, parameters: list[Any]) -> None:
        """In 16 bits without ZeRO, DeepSpeed takes a step at start-up, which decays the weights and counts in AdamW."""
        for state in self.adam.state.values():
            state["step"].zero_()
        for parameter in parameters:
            self.write(parameter, MASTER, parameter.data)

    def _held(self, parameter: Tensor, kind: str) -> Tensor:
        """Under ZeRO-3 it is padded to the same size on every rank, and may be a copy."""
        if self.stage == 0:
            master = private_names.master_weights(self.engine.optimizer).get(parameter, parameter)
            values = master if kind == MASTER else self.adam.state[master].get(kind, torch.zeros_like(master))
        elif self.stage < 3:
            values = private_names.fragment(parameter, None if kind == MASTER else kind)
        elif kind == MASTER:
            values = deepspeed.utils.safe_get_local_fp32_param(parameter)
        else:
            values = deepspeed.utils.safe_get_local_optimizer_state(parameter, kind)
        return values.data

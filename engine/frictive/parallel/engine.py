"""A model on a DeepSpeed engine. Every rank must make the same calls on one, in the same order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_scheduler

from frictive import distributed
from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import carried, lazy_weights, multimodal
from frictive.models.saving import weights_of
from frictive.parallel import zero3_gradients
from frictive.parallel.deepspeed_config import Config, adam_options
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.flat_parameters import FlatParameter
from frictive.parallel.optimizer_state import KINDS, MASTER, OptimizerState
from frictive.parallel.sharding import Root, gathered
from frictive.parallel.spans import Shard, Span

T = TypeVar("T")


class ScoringEngine:
    """Runs a model forward. A frozen model needs no more, and `Engine` adds training."""

    def __init__(self, root: Root, config: Config) -> None:
        self.model = root.model
        self._root = root
        self._unhooked = root.unhooked
        self._engine: Any = _initialize(root, config) if any(True for _ in root.parameters()) else root

    @property
    def copies(self) -> list[nn.Module]:
        """The model and, if its weights are sharded, the copy without DeepSpeed's hooks that `alone` gives."""
        return [self.model] if self._unhooked is None else [self.model, self._unhooked]

    @property
    def is_sharded(self) -> bool:
        return self._unhooked is not None

    def run(self, work: Callable[[nn.Module], T]) -> T:
        """Calls `work` with the model, inside the forward pass in which DeepSpeed gathers weights."""
        return self._engine(work)

    @contextmanager
    def alone(self) -> Iterator[nn.Module]:
        """The model with every weight gathered. All ranks enter, and within it they need not keep in step."""
        if self._unhooked is not None:
            with deepspeed.zero.GatheredParameters(list(self.model.parameters())):
                yield self._unhooked
            return
        with deepspeed.zero.GatheredParameters([flat for flat in self._root.parameters() if not flat.numel()]):
            yield self._root.forward(lambda model: model)

    def release(self) -> None:
        """Shards again whatever is gathered, as a forward pass that failed midway leaves it."""
        if not isinstance(self._engine, Root):
            self._engine.empty_partition_cache()

    def close(self) -> None:
        """Lets the model be freed. Its modules hold views of flat parameters, in a cycle that the collector misses."""
        for module in self.model.modules():
            for name, _ in module.named_parameters(recurse=False, remove_duplicate=False):
                vars(module).pop(name, None)
        if not isinstance(self._engine, Root):
            self._engine.destroy()


class Engine(ScoringEngine):
    def __init__(self, root: Root, config: Config, settings: Settings, steps: int) -> None:
        self.model = root.model
        self._root = root
        self._unhooked = root.unhooked
        self._trained = root.trained
        self._renamings = multimodal.state_renamings(self.model)
        groups = [
            {
                "params": [flat.parameter for flat in self._trained if flat.holds_matrices == matrices],
                "weight_decay": decay,
            }
            for matrices, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        self._adam = torch.optim.AdamW(
            [group for group in groups if group["params"]],
            settings.learning_rate or 0,
            fused=True,
            **adam_options(settings),
        )
        kind = "constant_with_warmup" if settings.lr_schedule == "constant" else settings.lr_schedule
        warmup_steps = settings.num_warmup_steps(steps)
        schedule = None if "scheduler" in config else get_scheduler(kind, self._adam, warmup_steps, steps)
        self._engine = _initialize(root, config, optimizer=self._adam, lr_scheduler=schedule)
        self._state = OptimizerState(self._engine, self._adam)
        if self._state.stage == 0:
            self._state.undo_start_up_step([flat.parameter for flat in self._trained])
        elif self._state.stage == 3:
            zero3_gradients.streamline(self._engine.optimizer, config)
        self.start_from({name: p for flat in self._trained if flat.is_proxy for name, p in flat.members.items()})

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Sets master weights, by name. DeepSpeed makes them from the model's 16-bit weights, which are rounded."""
        for flat in self._trained:
            if flat.members.keys() & weights.keys():
                sources = flat.members | weights
                covered = flat.members_in(self._state.held_span(flat.parameter))
                self._write(flat, MASTER, [span.of(lazy_weights.read(sources[name])) for name, span in covered.items()])

    def backward(self, loss: Tensor) -> None:
        """Adds to the step's gradient the sum, over ranks, of each one's loss."""
        self._engine.backward(loss * self._engine.dp_world_size, scale_wrt_gas=False)

    def step(self) -> float | None:
        """Returns the gradient's norm before clipping, or None if fp16 overflowed and its scale was lowered."""
        self._engine.step()
        self._update_members()
        if self._engine.was_step_applied():
            return float(self._engine.get_global_grad_norm())
        return None if self._engine.fp16_enabled() else torch.nan

    @property
    def learning_rate(self) -> float:
        return self._engine.get_lr()[0]

    def counters(self) -> dict[str, Any]:
        """The optimiser's step count, the schedule and the loss scale. A checkpoint needs these and `state`."""
        scaler = self._loss_scaler()
        return {
            "updates": max((int(state["step"]) for state in self._adam.state.values() if state), default=0),
            "learning_rates": [group["lr"] for group in self._adam.param_groups],
            "schedule": self._engine.lr_scheduler.state_dict(),
            "loss_scaler": {k: v for k, v in vars(scaler).items() if isinstance(v, int | float)} if scaler else {},
        }

    def state(self) -> Iterator[Shard]:
        """This rank's shards of each weight in fp32 and of AdamW's moments. Nothing is sent between ranks."""
        self._state.link_moments()
        for flat in self._trained:
            saved = self._state.saved_span(flat.parameter)
            covered = flat.members_in(saved)
            for kind in KINDS if covered else ():
                parts = self._state.read(flat.parameter, kind, saved).split([len(span) for span in covered.values()])
                for (name, span), values in zip(covered.items(), parts, strict=True):
                    yield Shard(self._state_name(name, kind), span.start, values)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights to save. For an adapter, or a model that came in fp32, they are the unrounded master weights."""
        if not isinstance(self.model, PeftModel) and not carried.of(self.model).in_fp32:
            yield from weights_of(self.model, gathered)
            return
        flats: dict[Tensor, FlatParameter] = {
            member: flat for flat in self._trained for member in flat.members.values()
        }
        masters: dict[Tensor, Tensor] = {}  # gathered, and not yet handed on

        def fetch(tensor: Tensor) -> Tensor:
            if tensor not in flats:
                return gathered(tensor)
            if tensor not in masters:
                flat = flats[tensor]
                masters.update(zip(flat.members.values(), self._masters_of_members(flat), strict=True))
            return masters.pop(tensor)

        yield from weights_of(self.model, fetch)

    def load_state(self, read: Callable[[str, Span], Tensor]) -> None:
        """Reads this rank's shards of what `state` gave. Nothing is sent between ranks, and `resume` must follow.

        DeepSpeed makes the optimiser's state in the first step, so one must have been taken.
        """
        self._state.link_moments()
        for flat in self._trained:
            covered = flat.members_in(self._state.held_span(flat.parameter))
            for kind in KINDS:
                self._write(flat, kind, [read(self._state_name(name, kind), span) for name, span in covered.items()])

    def resume(self, counters: dict[str, Any]) -> None:
        """Gives the model the master weights that were loaded, and sets the counters."""
        self._state.copy_masters_to([flat.parameter for flat in self._trained])
        self._update_members()
        for state in self._adam.state.values():
            state["step"].fill_(counters["updates"])
        for group, rate in zip(self._adam.param_groups, counters["learning_rates"], strict=True):
            group["lr"] = rate
        self._engine.lr_scheduler.load_state_dict(counters["schedule"])
        if scaler := self._loss_scaler():
            vars(scaler).update(counters["loss_scaler"])

    def follow_schedule(self) -> None:
        """Takes the learning rate from this run's schedule, where `resume` gave it that of a shorter run."""
        schedule = self._engine.lr_scheduler
        if isinstance(schedule, LambdaLR):
            factors = (factor(schedule.last_epoch) for factor in schedule.lr_lambdas)
            rates = [base * factor for base, factor in zip(schedule.base_lrs, factors, strict=True)]
        else:
            rates = schedule.get_lr()
        for group, rate in zip(self._adam.param_groups, rates, strict=True):
            group["lr"] = rate

    def _update_members(self) -> None:
        """After the parameters have changed, so that the model computes with their new values."""
        for flat in self._trained:
            if flat.is_proxy:
                flat.follow(self._state.gathered_master(flat.parameter))
            elif flat.owners:  # ZeRO-3 has gathered it, unless the DeepSpeed file limits what stays gathered
                with deepspeed.zero.GatheredParameters([flat.parameter], enabled=not flat.parameter.numel()):
                    flat.update_members()

    def _write(self, flat: FlatParameter, kind: str, parts: list[Tensor]) -> None:
        """`parts` has this rank's values for each member of which it holds any."""
        if parts:
            values = torch.cat([part.to(distributed.device(), torch.float32) for part in parts])
            self._state.write(flat.parameter, kind, values)

    def _state_name(self, member: str, kind: str) -> str:
        return f"{multimodal.renamed(member, self._renamings)}/{kind}"

    def _masters_of_members(self, flat: FlatParameter) -> list[Tensor]:
        """Each in a tensor of its own, on the first rank's CPU."""
        parts = flat.split(self._state.gathered_master(flat.parameter))
        return [part.to("cpu" if distributed.rank() == 0 else "meta", copy=True) for part in parts]

    def _loss_scaler(self) -> Any:
        wrapper = self._engine.optimizer
        return getattr(wrapper, "loss_scaler", None) if self._engine.fp16_enabled() else None


def _initialize(root: Root, config: Config, **training: Any) -> Any:
    try:
        engine = deepspeed.initialize(model=root, config=config, **training)[0]
    except (ValueError, AssertionError, deepspeed.runtime.config.DeepSpeedConfigError) as error:
        raise UserError(f"DeepSpeed refuses these settings: {error!s:.400}") from None
    root.keep_replicated_weights_gathered()
    return engine

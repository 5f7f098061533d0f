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
from frictive.parallel import private_names, zero3_gradients
from frictive.parallel.deepspeed_config import Config, adam_options
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.flat_parameters import FlatParameter
from frictive.parallel.sharding import Root, gathered, own_slice, shape

T = TypeVar("T")
MOMENTS = ("exp_avg", "exp_avg_sq")


class ScoringEngine:
    """Runs a model forward. A frozen model needs no more, and `Engine` adds training."""

    def __init__(self, root: Root, config: Config) -> None:
        self.model = root.model
        self._root = root
        self._unhooked = root.unhooked
        self._engine: Any = _initialize(root, config) if any(True for _ in root.parameters()) else root

    @property
    def copies(self) -> list[nn.Module]:
        """The model, and the twin with the same weights that `alone` uses if they are sharded."""
        return [self.model] if self._unhooked is None else [self.model, self._unhooked]

    @property
    def is_sharded(self) -> bool:
        return self._unhooked is not None

    def run(self, work: Callable[[nn.Module], T]) -> T:
        """work(model)"""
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
        if not self._engine.zero_optimization():
            self._undo_dummy_step()
        elif self._engine.zero_optimization_stage() == 3 and self._engine.device.type == "cuda":
            zero3_gradients.streamline(self._engine.optimizer, config)
        self.start_from({name: p for flat in self._trained if flat.is_proxy for name, p in flat.members.items()})

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Sets master weights, by name. DeepSpeed makes them from the model's 16-bit weights, which are rounded."""
        for flat in self._trained:
            if flat.members.keys() & weights.keys():
                parts = [weights.get(name, member) for name, member in flat.members.items()]
                self._set(
                    flat, "master", [lazy_weights.read(part).to(distributed.device(), torch.float32) for part in parts]
                )

    def backward(self, loss: Tensor) -> None:
        """Adds to the step's gradient the sum, over ranks, of each one's loss."""
        self._engine.backward(loss * self._engine.dp_world_size, scale_wrt_gas=False)

    def step(self) -> float | None:
        """Returns the gradient's norm before clipping, or None if fp16 overflowed and its scale was lowered."""
        self._engine.step()
        for flat in self._trained:
            if flat.is_proxy:
                flat.follow(self._full_state(flat.parameter, "master"))
            elif flat.owners:  # ZeRO-3 has gathered it, unless the DeepSpeed file limits what stays gathered
                with deepspeed.zero.GatheredParameters([flat.parameter], enabled=not flat.parameter.numel()):
                    flat.update_members()
        if self._engine.was_step_applied():
            return float(self._engine.get_global_grad_norm())
        return None if self._engine.fp16_enabled() else torch.nan

    @property
    def learning_rate(self) -> float:
        return self._engine.get_lr()[0]

    def counters(self) -> dict[str, Any]:
        """With `state`, all that a later step depends on."""
        scaler = self._loss_scaler()
        return {
            "updates": max((int(state["step"]) for state in self._adam.state.values() if state), default=0),
            "learning_rates": [group["lr"] for group in self._adam.param_groups],
            "schedule": self._engine.lr_scheduler.state_dict(),
            "loss_scaler": {k: v for k, v in vars(scaler).items() if isinstance(v, int | float)} if scaler else {},
        }

    def state(self) -> Iterator[tuple[str, Tensor]]:
        """Each weight in fp32 and AdamW's moments of it, unsharded, whatever the ZeRO stage and the number of ranks."""
        self._link_moments()
        for flat in self._trained:
            for kind in ("master", *MOMENTS):
                for name, value in zip(self._state_names(flat), self._of_members(flat, kind), strict=True):
                    yield f"{name}/{kind}", value

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """To save. An adapter or a model that came in fp32 gives its masters, since 16 bits round updates away."""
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
                masters.update(zip(flat.members.values(), self._of_members(flat, "master"), strict=True))
            return masters.pop(tensor)

        yield from weights_of(self.model, fetch)

    def restore(self, counters: dict[str, Any], read: Callable[[str, torch.Size], Tensor]) -> None:
        """DeepSpeed makes the optimiser's state in the first step, so one must have been taken."""
        self._link_moments()
        for flat in self._trained:
            parameter = flat.parameter
            for kind in ("master", *MOMENTS):
                members = zip(self._state_names(flat), flat.shapes, strict=True)
                value = self._set(flat, kind, [read(f"{name}/{kind}", size) for name, size in members])
                if kind == "master":
                    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                        parameter.data.copy_(value)
                        flat.update_members()
                    if flat.is_proxy:
                        flat.follow(value)
        for state in self._adam.state.values():
            state["step"].fill_(counters["updates"])
        for group, rate in zip(self._adam.param_groups, counters["learning_rates"], strict=True):
            group["lr"] = rate
        self._engine.lr_scheduler.load_state_dict(counters["schedule"])
        if scaler := self._loss_scaler():
            vars(scaler).update(counters["loss_scaler"])

    def follow_schedule(self) -> None:
        """Takes the learning rate from this run's schedule, where `restore` gave it that of a shorter run."""
        schedule = self._engine.lr_scheduler
        if isinstance(schedule, LambdaLR):
            factors = (factor(schedule.last_epoch) for factor in schedule.lr_lambdas)
            rates = [base * factor for base, factor in zip(schedule.base_lrs, factors, strict=True)]
        else:
            rates = schedule.get_lr()
        for group, rate in zip(self._adam.param_groups, rates, strict=True):
            group["lr"] = rate

    def _set(self, flat: FlatParameter, kind: str, parts: list[Tensor]) -> Tensor:
        """Gives the optimiser a value for each member, and returns them joined."""
        value = torch.cat([part.flatten() for part in parts]) if flat.owners else parts[0]
        if self._engine.zero_optimization():
            _zero_set(flat.parameter, kind, value)
        else:
            self._state_without_zero(flat.parameter, kind).data.copy_(value)
        return value

    def _state_names(self, flat: FlatParameter) -> list[str]:
        return [multimodal.renamed(name, self._renamings) for name in flat.members]

    def _of_members(self, flat: FlatParameter, kind: str) -> list[Tensor]:
        """Each in a tensor of its own, on the first rank's CPU."""
        parts = flat.split(self._full_state(flat.parameter, kind))
        return [part.to("cpu" if distributed.rank() == 0 else "meta", copy=True) for part in parts]

    def _full_state(self, parameter: Tensor, kind: str) -> Tensor:
        """A master weight or a moment, gathered from all ranks."""
        if kind != "master" and not any(self._adam.state.values()):  # fp16 has overflowed in every step so far
            return torch.zeros(shape(parameter))
        value = (
            _zero_get(parameter, kind)
            if self._engine.zero_optimization()
            else self._state_without_zero(parameter, kind)
        )
        return value.detach().reshape(shape(parameter))

    def _state_without_zero(self, parameter: Tensor, kind: str) -> Tensor:
        master = private_names.master_weights(self._engine.optimizer).get(parameter, parameter)
        return master if kind == "master" else self._adam.state[master].get(kind, torch.zeros_like(master))

    def _undo_dummy_step(self) -> None:
        """In 16 bits without ZeRO, DeepSpeed takes a step at start-up, which decays the weights and counts in AdamW."""
        for state in self._adam.state.values():
            state["step"].zero_()
        for flat in self._trained:
            self._state_without_zero(flat.parameter, "master").data.copy_(flat.parameter.data)

    def _link_moments(self) -> None:
        if self._engine.zero_optimization_stage() in (1, 2):
            private_names.link_moments(self._engine.optimizer)

    def _loss_scaler(self) -> Any:
        wrapper = self._engine.optimizer
        return getattr(wrapper, "loss_scaler", None) if self._engine.fp16_enabled() else None


def _zero_get(parameter: Tensor, kind: str) -> Tensor:
    if kind == "master":
        return deepspeed.utils.safe_get_full_fp32_param(parameter)
    return deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)


def _zero_set(parameter: Any, kind: str, value: Tensor) -> None:
    if hasattr(parameter, "ds_id"):  # ZeRO-3's "full" setters fail on a size that the ranks do not divide
        value = own_slice(value, parameter)
        value = nn.functional.pad(value, (0, parameter.ds_tensor.numel() - len(value)))
        set_master = deepspeed.utils.safe_set_local_fp32_param
        set_moment = deepspeed.utils.safe_set_local_optimizer_state
    else:
        set_master = deepspeed.utils.safe_set_full_fp32_param
        set_moment = deepspeed.utils.safe_set_full_optimizer_state
    if kind == "master":
        set_master(parameter, value)
    else:
        set_moment(parameter, value, kind)


def _initialize(root: Root, config: Config, **training: Any) -> Any:
    try:
        return deepspeed.initialize(model=root, config=config, **training)[0]
    except (ValueError, AssertionError, deepspeed.runtime.config.DeepSpeedConfigError) as error:
        raise UserError(f"DeepSpeed refuses these settings: {error!s:.400}") from None

"""A DeepSpeed that moves a private name stops the run, where setting the old name would do nothing."""

import pytest
import torch

from frictive.errors import UserError
from frictive.parallel import private_names, zero3_gradients
from frictive.parallel.deepspeed_import import deepspeed


def test_weights_are_not_sharded_without_the_hook_that_fills_them(monkeypatch):
    monkeypatch.delattr(deepspeed.zero.Init, "_zero_init_param")
    with pytest.raises(UserError, match="_zero_init_param"):
        private_names.partition(torch.nn.Linear(2, 2), torch.float32, {}, print)


def test_a_missing_flag_or_method_is_not_set():
    with pytest.raises(UserError, match="is_external_param"):
        private_names.keep_gathered_after_its_module(torch.zeros(2))
    with pytest.raises(UserError, match="avg_scatter_grads"):
        zero3_gradients.streamline(torch.nn.Module(), {})

"""A patch leaves its object as it was, and is refused when the name that it relies on is gone."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tiny
from frictive.errors import UserError
from frictive.overrides import replaced
from frictive.tree.patches import eval_mode, is_checkpointed, tree_attention


@pytest.mark.parametrize("name", ["in_features", "forward", "weight"])  # the instance's, the class's, a parameter
def test_an_attribute_is_restored_even_after_an_error(name):
    linear = torch.nn.Linear(2, 3)
    before = dict(vars(linear))
    with pytest.raises(KeyError), replaced(linear, name, "patched"):
        assert getattr(linear, name) == "patched"
        raise KeyError
    assert vars(linear) == before


def test_a_renamed_attribute_is_not_set_in_silence():
    linear = torch.nn.Linear(2, 3)
    with pytest.raises(UserError, match=r"Linear\._renamed"), replaced(linear, "_renamed", True):
        pass
    assert not hasattr(linear, "_renamed")


def test_a_config_that_keeps_its_attention_elsewhere_is_refused():
    model = tiny.model()
    del model.config._attn_implementation_internal
    with pytest.raises(UserError, match="_attn_implementation_internal"), tree_attention(model):
        pass


@pytest.mark.parametrize("name", ["_gradient_checkpointing_func", "checkpoint_fn"])
def test_a_checkpointed_layer_that_keeps_its_function_elsewhere_is_refused(name):
    model = tiny.model()
    implementation = model.config._attn_implementation
    layers = model.get_decoder().layers
    assert not is_checkpointed(layers[-1])
    if name == "checkpoint_fn":
        layers[-1] = checkpoint_wrapper(layers[-1])
    else:
        model.gradient_checkpointing_enable()
    assert is_checkpointed(layers[-1])

    delattr(layers[-1], name)
    with pytest.raises(UserError, match=name), tree_attention(model):
        pass
    assert model.config._attn_implementation == implementation


def test_each_module_gets_its_own_mode_back():
    model = torch.nn.Sequential(torch.nn.Dropout().eval(), torch.nn.Dropout())
    with eval_mode(model):
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model] == [False, True]

"""Models with mixers give, on the tree, what each sequence gives alone."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.mamba2 import modeling_mamba2

import hybrids
import plain
import simulated_gpu
import tiny
from frictive import tree_logprobs
from frictive.data.example import TokenSequence
from frictive.errors import UserError
from frictive.models import loading
from frictive.models.layers import linear
from frictive.tree.batch import collate, tree_size
from frictive.tree.mixers import paths
from frictive.tree.probe import probe
from hybrids import fan


@pytest.fixture(autouse=True)
def several_groups(monkeypatch):
    monkeypatch.setitem(paths.SMALL_GROUP, tiny.DEVICE.type, 0)


def on_tree(model):
    scorer = probe(model, 100, tiny.DEVICE)
    assert (scorer.layout, scorer.why_unshared) == ("tree", "")
    return lambda sequences: scorer(model, collate(sequences, "tree", tiny.DEVICE))[0]


def random_tree(seed):
    """The simulated GPU spends its time on each token."""
    return hybrids.random_tree(seed, *((4, 8) if simulated_gpu.installed() else (8, 24)))


def assert_as_alone(model, seed=0, original=None):
    sequences = random_tree(seed)
    plain.assert_as_alone(model, on_tree(model)(sequences), sequences, original)


@pytest.mark.parametrize(("seed", "family"), list(enumerate(hybrids.REQUIRED)))
def test_values_and_gradients_are_those_of_each_sequence_alone(family, seed):
    assert_as_alone(hybrids.model(family).to(tiny.DEVICE), seed)


@pytest.mark.families
@pytest.mark.parametrize("seed", [10, 11, 12])
@pytest.mark.parametrize("family", hybrids.REQUIRED | hybrids.OTHERS)
def test_every_recurrent_family_shares(family, seed):
    assert_as_alone(hybrids.model(family).to(tiny.DEVICE), seed)


def test_a_made_up_mixer_shares():
    assert_as_alone(hybrids.made_up().to(tiny.DEVICE))


def test_a_path_may_be_as_long_as_a_mixers_state_has_heads():
    """MiniMax's mixer also returns its state, [paths, 4 heads, ...], and the longest path here reads 4 tokens."""
    model = hybrids.model("minimax").to(tiny.DEVICE)
    rows = [[5, 6, 7, 8, 9], [5, 7, 7]]
    sequences = [TokenSequence(np.array(row, np.int32), np.arange(len(row)) > 0) for row in rows]
    plain.assert_as_alone(model, on_tree(model)(sequences), sequences)


@pytest.mark.filterwarnings("error:tree_logprobs")
def test_tree_logprobs_shares_a_hybrids_rows_whichever_side_they_are_padded_on():
    model = hybrids.model("qwen3_5_text").to(tiny.DEVICE)
    ids = torch.tensor([[0, 0, 5, 6, 7, 8], [5, 6, 7, 9, 10, 0]], device=tiny.DEVICE)
    logprobs = tree_logprobs(model, ids, ids, ids > 0)
    alone = torch.cat([plain.logprobs(model, tokens) for tokens in ([5, 6, 7, 8], [5, 6, 7, 9, 10])])
    torch.testing.assert_close(torch.cat([logprobs[0, 3:], logprobs[1, 1:5]]), alone, atol=1e-4, rtol=0)


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.train()


CHECKPOINTING = {
    "ours": lambda model: loading.checkpoint_layers(model, 2),
    "reentrant": lambda model: by_transformers(model, True),
    "non-reentrant": lambda model: by_transformers(model, False),
}


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_it_holds_under_folded_lora_and_checkpointing(checkpointing):
    """OLMo's mixer has the q_proj, k_proj and v_proj that are computed in one call."""
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    original = get_peft_model(hybrids.model("olmo_hybrid"), config).to(tiny.DEVICE)
    model = copy.deepcopy(original)
    linear.fuse(model, share_inputs=True)
    CHECKPOINTING[checkpointing](model)
    assert_as_alone(model, original=original)


@pytest.mark.parametrize("wrapped", ["LlamaDecoderLayer", "Echo"])
def test_it_holds_under_torchs_checkpoint_wrapper(wrapped):
    model = hybrids.made_up().to(tiny.DEVICE)
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == wrapped)
    assert_as_alone(model)


def test_a_copy_of_a_mixer_that_peft_swaps_in_is_on_paths_too():
    model = get_peft_model(hybrids.made_up(), LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]))
    score = on_tree(model.to(tiny.DEVICE))
    sequences = random_tree(0)
    with model.disable_adapter():
        alone = torch.cat([plain.logprobs(model, sequence.tokens) for sequence in sequences])
        torch.testing.assert_close(score(sequences), alone, atol=1e-4, rtol=0)


def test_the_kernel_that_bypasses_a_projection_in_training_mode_is_not_used(monkeypatch):
    original = hybrids.model("mamba2").to(tiny.DEVICE)
    monkeypatch.setattr(modeling_mamba2, "mamba2_split_conv1d_scan_combined", pytest.fail)
    assert_as_alone(copy.deepcopy(original).train(), original=original)


def test_every_tree_enters_the_same_modules_in_the_same_order():
    """ZeRO-3 gathers weights as modules are entered, so ranks that differed in this would hang."""
    model = hybrids.made_up().to(tiny.DEVICE)
    score = on_tree(model)
    entered = []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: entered.append(name))
    orders = []
    for sequences in (fan(1, prefix=0), fan(6, prefix=10), random_tree(0)):
        score(sequences).sum().backward()
        orders.append(entered.copy())
        entered.clear()
    assert orders[0] == orders[1] == orders[2]
    assert {Counter(orders[0])[f"model.layers.0.mlp.{name}"] for name in ("first", "norm", "second", "last")} == {1}
    assert_as_alone(model)


def test_projections_run_once_for_each_node():
    model = hybrids.made_up().to(tiny.DEVICE)
    score = on_tree(model)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        score(fan(5, prefix=10))
    flops = {name.rpartition(".")[2]: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    assert flops["first"] == flops["third"] == flops["last"] == 2 * tree_size(fan(5, prefix=10)) * 32 * 24


@pytest.mark.skipif(simulated_gpu.installed(), reason="its long paths take minutes there")
def test_memory_does_not_grow_with_branches_times_prefix():
    model = hybrids.model("mamba2").to(tiny.DEVICE)
    score = on_tree(model)

    def peak(branches):
        model.zero_grad()
        with tiny.Peak(model.parameters()) as memory:
            score(fan(branches)).sum().backward()
        return memory.most

    assert peak(8) < 1.2 * peak(2)


def test_a_model_that_cuts_the_tree_into_pieces_is_stopped():
    score = on_tree(hybrids.model("xlstm", max_inference_chunksize=128).to(tiny.DEVICE))
    with pytest.raises(UserError, match="only a part of a batch of 202 tokens"):
        score(fan(2))

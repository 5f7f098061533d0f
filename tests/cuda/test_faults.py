"""Mistakes that only a GPU would show are planted in the product, and each must fail a run.

The rest of the file holds the product to what it must do on CUDA: download nothing, and hide no fault of its own.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

import frictive.trainer.run  # noqa: F401  (imported later, it would keep a planted fault for good)
import launch
import tiny
from frictive import distributed
from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import loading
from frictive.models.size import Size
from frictive.models.source import Source
from frictive.tree import batch, scores
from frictive.tree.attention import cuda
from frictive_kernels import gather

ROWS = [{"prompt": "a b", "chosen": "c", "rejected": "d"}]


def train(model):
    return launch.train("dpo", model=model, data=tiny.write("rows.jsonl", ROWS), max_steps=1)


def then(function, change):
    return lambda *args, **kwargs: change(function(*args, **kwargs))


def with_arguments(function, change):
    return lambda *args, **kwargs: function(*change(*args), **kwargs)


PLANTED = {
    "token ids left on the host": (batch, "on_device", then(batch.on_device, torch.Tensor.cpu), "device|cpu tensor"),
    "a host pointer for Triton": (scores, "on_device", then(batch.on_device, torch.Tensor.cpu), "cpu tensor"),
    "a host tensor for NCCL": (
        distributed,
        "all_reduce",
        with_arguments(distributed.all_reduce, lambda x: [x.cpu()]),
        "No backend type",
    ),
    "NumPy on the device": (distributed, "all_reduce", then(distributed.all_reduce, torch.Tensor.numpy), "to numpy"),
    "64-bit offsets for flash attention": (
        cuda,
        "torch_varlen",
        with_arguments(cuda.torch_varlen, lambda q, k, v, cu_q, *rest: (q, k, v, cu_q.long(), *rest)),
        "int32",
    ),
    "fp32 for flash attention": (
        cuda,
        "torch_varlen",
        with_arguments(cuda.torch_varlen, lambda q, k, v, *rest: (q.float(), k.float(), v.float(), *rest)),
        "fp16 and bf16",
    ),
    "a grid that is too tall": (gather, "_grid", lambda out: (1, 2**16), "invalid argument"),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_fails_the_run(llama, monkeypatch, name):
    *fault, message = PLANTED[name]
    monkeypatch.setattr(cuda, "FLASH_ATTN", False)
    monkeypatch.setattr(*fault)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        train(llama)


@pytest.fixture
def downloads(monkeypatch):
    """The kernels that were asked of the Hub."""
    asked = []

    def ask(name, *_, **__):
        asked.append(name)
        raise ConnectionError("offline")

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", ask, raising=False)
    monkeypatch.setattr(hub_kernels.LayerRepository, "load", ask, raising=False)
    return asked


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it began to download in 5.27")
def test_transformers_alone_would_download(llama, downloads):
    with pytest.raises(ConnectionError):
        AutoModelForCausalLM.from_pretrained(llama, device_map=tiny.DEVICE)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "kernels-community/flash-attn3"}),
        ("llama", {"attn_implementation": "flash_attention_2"}),
        ("mixtral", {"experts_implementation": "sonicmoe"}),
        ("rwkv", {}),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}),
    ],
)
def test_no_load_asks_the_hub_for_a_kernel(downloads, kind, changes):
    folder = tiny.save("model", tiny.model(kind, num_local_experts=4))
    downloads.clear()
    change_config(folder, **changes)
    source = Source.find(folder)
    Size.of(source.config, Settings())
    model = loading.load(source, torch.bfloat16)
    model(input_ids=torch.ones(1, 4, dtype=torch.long, device=tiny.DEVICE), use_cache=False).logits.sum().backward()
    assert downloads == []


def test_a_format_that_needs_downloaded_kernels_is_refused():
    change_config(folder := tiny.save("model", tiny.model()), quantization_config={"quant_method": "eetq"})
    with pytest.raises(UserError, match="quantised with eetq"):
        loading.load(Source.find(folder), torch.bfloat16)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        (
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"},
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,expandable_segments:True"},
        ),
        (
            {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
            {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
        ),
    ],
)
def test_segments_are_expandable_unless_the_user_says_otherwise(llama, monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "ALLOC_CONF" not in k} | given)
    launch.main(["plan", "--model", llama])
    assert {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name} == expected


def test_a_run_without_vllm_says_that_it_would_be_faster(llama, monkeypatch, capsys):
    monkeypatch.setattr("frictive.rollout.choice.has_vllm", lambda: False)
    flags = {"reward": "finished", "group_size": 2, "max_new_tokens": 1, "max_steps": 1}
    run = launch.train("grpo", model=llama, data=tiny.write("rows.jsonl", ROWS), **flags)
    assert launch.record(run)["sampler"] == "builtin"
    assert "vLLM would be faster, but it is not installed" in capsys.readouterr().out

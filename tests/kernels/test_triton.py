"""The Triton kernels without a GPU: interpreted for their values, compiled for the hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from frictive_kernels import gather, paged_attention, segments, tiles_triton

pytestmark = pytest.mark.compiles
LEAST_SHARED_MEMORY = 99 * 1024  # that a program gets on any GPU since Ampere
INDICES = {"target_ids", "offsets", "index", "order"}
SCALARS = {"start": "i32", "width": "i32", "outer": "fp32", "inner": "fp32"}
OPTIONAL = {"bias", "inner", "moments", "tilts", "reference"}
KERNELS = [  # each with its block, and the arguments that take the model's type
    (tiles_triton.absorb_kernel, tiles_triton.BLOCK, []),
    (tiles_triton.differentiate_kernel, tiles_triton.BLOCK, ["out"]),
    (segments.segment_sums_kernel, segments.BLOCK, []),
    (gather.gather_rows_kernel, gather.BLOCK, ["source", "out"]),
    (gather.sum_rows_kernel, gather.BLOCK, ["source", "out"]),
]


@pytest.mark.slow
def test_the_kernels_pass_the_cpu_paths_tests_under_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "interpreted", str(Path(__file__).parent)]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "options", "aligned"), [("bf16", False, True), ("fp16", True, False), ("fp32", True, True)]
)
@pytest.mark.parametrize(("kernel", "block", "typed"), KERNELS, ids=[kernel.__name__ for kernel, *_ in KERNELS])
def test_they_compile_without_spilling_registers(kernel, block, typed, dtype, options, aligned, capability):
    """Sizes are run-time arguments, so all shapes share these builds: 8B's and 32B's are the aligned ones."""
    names = kernel.arg_names
    constants = {"BLOCK": block} | {name: None for name in names if name in OPTIONAL and not options}
    types = (
        dict.fromkeys(INDICES, "*i64")
        | SCALARS
        | dict.fromkeys(typed, f"*{dtype}")
        | dict.fromkeys(constants, "constexpr")
    )
    signature = {name: types.get(name, "*fp32") for name in names}
    assert spilled_bytes(kernel, signature, constants, capability, aligned=aligned) == [0, 0]


@pytest.mark.parametrize("is_decoding", [True, False])
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "key_dim", "value_dim", "options"),
    [
        pytest.param("bf16", 32, 8, 128, 128, {}, id="llama-3"),
        pytest.param("bf16", 64, 8, 64, 64, {"sinks": "*fp32"}, id="gpt-oss", marks=pytest.mark.families),
        pytest.param("fp16", 16, 8, 256, 256, {"softcap": "fp32"}, id="gemma-2", marks=pytest.mark.families),
        pytest.param("bf16", 32, 4, 512, 512, {}, id="gemma-4", marks=pytest.mark.families),
        pytest.param("bf16", 16, 16, 192, 128, {}, id="deepseek", marks=pytest.mark.families),
        pytest.param("fp32", 9, 3, 64, 64, {}, id="smollm2", marks=pytest.mark.families),
    ],
)
def test_so_does_the_samplers_attention(dtype, heads, kv_heads, key_dim, value_dim, options, is_decoding):
    kernel = paged_attention.paged_attention_kernel
    query = torch.empty(1, heads, key_dim, dtype=torch.float32 if dtype == "fp32" else torch.float16)
    constants = paged_attention.block_sizes(query, torch.empty(1, kv_heads, value_dim), is_decoding=is_decoding)
    constants |= dict.fromkeys({"sinks", "softcap"} - options.keys())
    types = {"paths": "*i32", "tiles": "*i32", "scale": "fp32", "window": "i32", "chunk": "i32"} | options
    signature = {name: "constexpr" if name in constants else types.get(name, f"*{dtype}") for name in kernel.arg_names}
    assert spilled_bytes(kernel, signature, constants, 90, **paged_attention.launch_options(constants)) == [0, 0]


def spilled_bytes(kernel, signature, constants, capability, aligned=True, **launch):
    """Stores and loads."""
    divisible = [i for i, kind in enumerate(signature.values()) if kind[0] == "*" or (aligned and kind == "i32")]
    source = ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in divisible})
    built = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=launch)
    assert built.metadata.shared <= LEAST_SHARED_MEMORY
    Path("kernel.ptx").write_text(built.asm["ptx"])
    architecture = f"-arch=sm_{capability}{'a' if capability == 90 else ''}"
    command = [triton.knobs.nvidia.ptxas.path, "-v", architecture, "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [int(count) for count in re.findall(r"(\d+) bytes spill", report)]

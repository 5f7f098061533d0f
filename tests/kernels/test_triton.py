"""The Triton kernels without a GPU: interpreted for their values, compiled for the hardware."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from frictive_kernels import gather, segments, tiles_triton

pytestmark = pytest.mark.compiles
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
    divisible = [i for i, kind in enumerate(signature.values()) if kind[0] == "*" or (aligned and kind == "i32")]
    source = ASTSource(kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in divisible})
    Path("kernel.ptx").write_text(triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"])
    architecture = f"-arch=sm_{capability}{'a' if capability == 90 else ''}"
    command = [triton.knobs.nvidia.ptxas.path, "-v", architecture, "kernel.ptx", "-o", "kernel.cubin"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert re.findall(r"(\d+) bytes spill", report) == ["0", "0"]

"""Counts what the simulated GPU is asked to do, and estimates from the counts how long an H100 would take.

A kernel takes as long as its FLOPs or its bytes need, whichever is longer. The host issues kernels at a fixed cost each
and runs ahead of the device until it has to wait for a result, so a step of many small kernels is bound by the host.
Reducing gradients between GPUs is assumed to hide behind the backward pass. Gathering the updated weights can run
beside the rest of the optimiser's work, and must end before the next step begins.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import prod

from torch import Tensor

from simulated_gpu.events import Event
from simulated_gpu.operators import tensors_in

# All assumed. The rates are what an H100 reaches in practice, not its peaks.
MATMUL_RATE = 680e12  # FLOP/s in bf16
ATTENTION_RATE = 350e12
BANDWIDTH = 2.8e12  # bytes/s
LINK_BANDWIDTH = 300e9  # bytes/s into one GPU
SHORTEST_KERNEL = 2e-6  # seconds
HOST_SECONDS = {"kernel": 10e-6, "triton": 40e-6, "view": 2e-6, "collective": 30e-6, "copy": 10e-6, "sync": 10e-6}

MATMULS = {"mm", "addmm", "addmm_", "bmm", "_grouped_mm"}
NARROW = 256  # a product with a side this short, such as LoRA's, is bound by its bytes
READS_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
OVERWRITES = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
GATHERS = {"embedding", "index", "index_select", "gather"}  # they read only as much as they write
SCATTERS = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_", "scatter_reduce_"}
# The arguments that a Triton kernel both reads and writes.
IN_PLACE = {
    "_triton_rope": ("q_ptr", "k_ptr"),
    "_swiglu_backward_kernel": ("a_ptr", "b_ptr"),
    "_geglu_tanh_backward_kernel": ("a", "b"),
    "liger_cross_entropy_kernel": ("X_ptr", "X_ptr"),  # it reads the logits twice
    "_backward_kernel": ("mm_ptr",),
}


@dataclass
class Cost:
    """A listener for `simulated_gpu.events`."""

    gpus: int
    flops: float = 0.0
    bytes: int = 0  # moved by everything but the large products and attention
    launches: int = 0
    syncs: int = 0
    collective_bytes: int = 0
    gather_seconds: float = 0.0
    host_seconds: float = 0.0  # busy, not waiting
    device_seconds: Counter = field(default_factory=Counter)  # by kernel
    _host_clock: float = 0.0
    _device_clock: float = 0.0
    _link_clock: float = 0.0

    @property
    def seconds(self) -> float:
        return max(self._host_clock, self._device_clock)

    def __call__(self, event: Event) -> None:
        self.host_seconds += HOST_SECONDS[event.kind]
        self._host_clock += HOST_SECONDS[event.kind]
        if event.kind == "sync":
            self.syncs += 1
            self._host_clock = self.seconds
        elif event.kind == "collective":
            self._communicate(event)
        elif event.kind in ("kernel", "triton"):
            self._run(event)

    def end_step(self) -> None:
        self._host_clock = self._device_clock = max(self.seconds, self._link_clock)

    def _communicate(self, event: Event) -> None:
        size = max(map(_size, event.arguments["tensors"]))
        self.launches += 1
        self.collective_bytes += size
        if "allgather" in event.name:
            seconds = size * (1 - 1 / self.gpus) / LINK_BANDWIDTH
            self.gather_seconds += seconds
            self._link_clock = max(self._link_clock, self.seconds) + seconds

    def _run(self, event: Event) -> None:
        name, flops, moved, rate = event.name, 0.0, _bytes_moved(event), MATMUL_RATE
        if name in MATMULS:
            a, b = [tensor for key, tensor in event.arguments.items() if key != "out" and tensors_in(tensor)][-2:]
            flops = 2 * a.numel() * b.shape[-1]
            name = "narrow products" if min(*a.shape[-2:], b.shape[-1]) <= NARROW else "large products"
        elif "flash_attention" in name:
            name, flops, rate = "attention", _attention_flops(event), ATTENTION_RATE
        elif name == "linalg_solve_triangular":
            flops = event.arguments["B"].numel() * event.arguments["self"].shape[-1]
        elif name == "convolution":
            flops = 2 * event.outputs[0].numel() * prod(event.arguments["weight"].shape[1:])
        elif name == "convolution_backward":
            flops = 4 * event.arguments["grad_output"].numel() * prod(event.arguments["weight"].shape[1:])
        seconds = max(flops / rate, moved / BANDWIDTH, SHORTEST_KERNEL)
        self.flops += flops
        self.bytes += 0 if name in ("large products", "attention") else moved
        self.launches += 1
        self.device_seconds[name] += seconds
        self._device_clock = self.seconds + seconds


def _size(tensor: Tensor) -> int:
    """A broadcast dimension is read once."""
    return tensor.element_size() * prod(n for n, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)


def _bytes_moved(event: Event) -> int:
    sizes = {name: sum(map(_size, tensors_in(value))) for name, value in event.arguments.items()}
    outputs = sum(map(_size, event.outputs))
    if event.name == "gather_rows_kernel":
        return 2 * sizes["out"]
    if event.kind == "triton":
        return sum(sizes.values()) + sum(sizes[name] for name in IN_PLACE.get(event.name, ()))
    if event.name in READS_NOTHING:
        return outputs
    if event.name in GATHERS:
        return 2 * outputs
    if event.name in SCATTERS:
        return 2 * (sum(sizes.values()) - sizes["self"])
    written = sum(sizes.get(name, 0) for name in event.written)
    if event.name == "_fused_adamw_" and not sizes.get("grad_scale"):
        written -= sizes["grads"]
    if event.name in OVERWRITES or "out" in event.written:
        return sum(sizes.values())
    return sum(sizes.values()) + (written or outputs)


def _attention_flops(event: Event) -> float:
    """Causal, with each sequence's queries at the end of its keys. The backward pass has five products to two."""
    queries, keys = (event.arguments[name].diff().double() for name in ("cum_seq_q", "cum_seq_k"))
    pairs = (queries * (keys - (queries - 1) / 2)).sum().item()
    return 2 * pairs * prod(event.arguments["query"].shape[1:]) * (5 if "backward" in event.name else 2)

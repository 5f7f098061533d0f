"""What CUDA's attention operators refuse. These run on both GPUs, which holds the simulated one to the real one."""

import pytest
import torch

aten = torch.ops.aten


def inputs(dtype=torch.bfloat16, kv_heads=4, key_size=16, value_size=16, offsets=torch.int32):
    shapes = [(4, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    cu_seqlens = torch.tensor([0, 3, 8], dtype=offsets, device="cuda")
    return [torch.randn(8, *shape, dtype=dtype, device="cuda") for shape in shapes], (cu_seqlens, cu_seqlens, 5, 5)


def flash(**changes):
    tensors, lengths = inputs(**changes)
    return aten._flash_attention_forward(*tensors, *lengths, 0.0, True, False)[0]


def efficient(**changes):
    tensors, lengths = inputs(**changes)
    return aten._efficient_attention_forward(*(x[None] for x in tensors), None, *lengths, 0.0, 2)[0]


CASES = [
    (flash, {"kv_heads": 2}, {"kv_heads": 3}),
    (flash, {"dtype": torch.float16}, {"dtype": torch.float32}),
    (flash, {"key_size": 256, "value_size": 256}, {"key_size": 264, "value_size": 264}),
    (flash, {"key_size": 8, "value_size": 8}, {"key_size": 12, "value_size": 12}),
    (flash, {}, {"value_size": 8}),
    (flash, {}, {"offsets": torch.int64}),
    (efficient, {}, {"kv_heads": 2}),
    (efficient, {"dtype": torch.float32}, {"dtype": torch.float64}),
    (efficient, {"key_size": 512, "value_size": 8}, {"key_size": 12, "value_size": 12}),
    (efficient, {}, {"offsets": torch.int64}),
]


@pytest.mark.parametrize(("operator", "taken", "refused"), CASES)
def test_an_operator_takes_one_input_and_refuses_the_other(operator, taken, refused):
    assert operator(**taken).isfinite().all()
    with pytest.raises(RuntimeError):
        operator(**refused)

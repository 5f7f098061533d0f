import pytest
import torch

from frictive_kernels.gather import gather_rows
from frictive_kernels.segments import segment_sums
from tiny import DEVICE

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [1, 700])
def test_gathering_is_indexing_and_its_gradient_is_rounded_once(dtype, width):
    torch.manual_seed(0)
    source, upstream = (torch.randn(rows, width, device=DEVICE).to(dtype) for rows in (7, 60))
    index, exact = torch.randint(6, (60,), device=DEVICE), source.double().requires_grad_()
    gathered = gather_rows(source.requires_grad_(), index)
    assert torch.equal(gathered, source[index])
    gathered.backward(upstream)
    exact[index].backward(upstream.double())
    torch.testing.assert_close(source.grad, exact.grad.to(dtype))


def test_segment_sums_subtract_before_they_add():
    torch.manual_seed(0)
    reference, lengths = torch.randn(903, device=DEVICE) - 1000, [0, 600, 3, 0, 300]
    values = reference + torch.randn(903, device=DEVICE) / 1000
    expected = torch.stack([part.sum() for part in (values.double() - reference.double()).split(lengths)])
    sums = segment_sums(values, torch.tensor([0, *lengths], device=DEVICE).cumsum(0), reference)
    torch.testing.assert_close(sums, expected.float(), atol=1e-7, rtol=1e-6)

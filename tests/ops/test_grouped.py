"""The experts' grouped matmul."""

import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.emulator import emulated_gpu
from tests.support.grouped import check_grouped
from tests.support.steps import BF16, DTYPES, FP32, name_of


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(
    ("sizes", "unused", "inputs", "outputs"),
    [
        ([0, 0], 0, 8, 8),
        ([0, 0], 3, 8, 8),
        ([1], 0, 1, 1),
        ([0, 17, 0, 1, 16, 0], 20, 24, 40),
        ([15, 1, 33, 2], 5, 7, 70),
        ([70, 0, 63, 1], 9, 66, 130),
        ([129, 0, 255], 130, 35, 260),
    ],
)
@pytest.mark.cpu
def test_against_a_matmul_per_expert(device, sizes, unused, inputs, outputs, dtype):
    check_grouped(sizes, unused, inputs, outputs, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("sizes", "unused"), [([0, 0], 3), ([0, 17, 0, 1, 16, 0], 20), ([300], 1)])
@pytest.mark.cpu
def test_a_bias(device, sizes, unused, dtype):
    check_grouped(sizes, unused, 24, 40, dtype, device, bias=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_unused_rows_add_nothing_to_a_bias_between_two_calls(device, dtype):
    sizes, offsets = [5, 0, 9], torch.tensor([5, 5, 14], dtype=torch.int32, device=device)
    shapes = [(30, 16), (3, 24, 16), (3, 24), (3, 16, 24)]
    inputs = [(torch.randn(shape) / 3).to(device, dtype).requires_grad_() for shape in shapes]
    expert = torch.tensor([0] * 5 + [2] * 25)  # the unused rows pick up the last expert's bias

    def gradients(linear, ends, rows, first, bias, second):
        y = linear((linear(rows, first, ends) + bias.double()[expert]).to(rows), second, ends)
        return torch.autograd.grad((y + 1).square().sum(), (rows, first, bias, second))

    expected = gradients(oracle.grouped_linear, sizes, *map(oracle.leaf, inputs))
    for pair in zip(gradients(sk.grouped_linear, offsets, *inputs), expected, strict=True):
        oracle.assert_close(*pair, oracle.tolerance(dtype))


@pytest.mark.parametrize("sizes", [[32, 64, 0, 16], [128, 256], [512, 0, 768]])
def test_rows_that_fill_their_tiles_exactly(device, sizes):
    check_grouped(sizes, 0, 16, 16, BF16, device, bias=True)


def test_a_gradient_with_stride_zero(device):
    check_grouped([3, 5], 0, 8, 8, BF16, device, torch.ones(()).to(device, BF16).expand(8, 8))


@pytest.mark.kernels
def test_a_thousand_experts(device):
    offsets = torch.arange(1024, dtype=torch.int32, device=device) // 500
    rows, weight = torch.randn(2, 8).to(device, BF16), torch.randn(1024, 8, 8).to(device, BF16)
    expected = torch.stack([weight[500] @ rows[0], weight[1000] @ rows[1]])
    oracle.assert_close(sk.grouped_linear(rows, weight, offsets), expected, 1e-2)


def test_a_decode_step_reads_no_idle_experts_weights():
    from tests.support.emulator.interpreter import Accesses

    rows, weight = torch.randn(3, 16), torch.randn(6, 16, 16)
    offsets = torch.tensor([0, 2, 2, 2, 3, 3], dtype=torch.int32)
    with emulated_gpu(), torch.no_grad(), torch.autocast("cpu", BF16):
        out = sk.grouped_linear(rows, weight, offsets)
    read = {(int(a) - weight.data_ptr()) // 1024 for load, *_ in Accesses.last.loads for a in load}
    assert read & set(range(6)) == {1, 4}
    oracle.assert_close(out[2], weight[4] @ rows[2], 1e-2)


def test_offsets_out_of_range_stay_inside_the_tensors(device):
    rows, weight = torch.randn(8, 4).to(device), torch.randn(3, 4, 4).to(device).requires_grad_()
    out = sk.grouped_linear(rows, weight, torch.tensor([-5, 3, 99], device=device).int())
    out.sum().backward()
    oracle.assert_close(out, torch.cat([rows[:3] @ weight[1].T, rows[3:] @ weight[2].T]), 1e-4)


@pytest.mark.parametrize("ends", [[-5, 3, 99], [6, 2, 7], [9, 4, 1], [3, 2**31 - 1, -(2**31)]])
def test_offsets_that_decrease_or_pass_the_last_row_act_in_bf16_as_in_fp32(device, ends):
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    inputs, results = [torch.randn(shape).to(device, BF16) for shape in ((8, 16), (3, 16, 16))], []
    for dtype in (BF16, FP32):
        rows, weight = (tensor.detach().to(dtype).requires_grad_() for tensor in inputs)
        out = sk.grouped_linear(rows, weight, offsets)
        results.append([out, *torch.autograd.grad(out.sum(), (rows, weight))])
    for narrow, wide in zip(*results, strict=True):
        assert wide.isfinite().all()
        oracle.assert_close(narrow, wide, 1e-2)

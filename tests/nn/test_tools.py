"""What PyTorch's tools see in a layer: its program, its FLOPs, its graph and what it saves."""

import io

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import switch_kernels as sk
from tests.support import oracle
from tests.support.ffn import ACTIVATIONS, ffn_inputs, layer_and_input, packed, random_choices
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, FP32, name_of

TOP_2 = {"top_k": 2, "normalize": True, "activation": "swiglu", "expert_bias": True}


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        output, loss, _ = self.layer(x, residual=x)
        return output, loss


@pytest.mark.parametrize(
    ("strict", "options"), [(False, {}), (True, {}), (False, TOP_2), (True, TOP_2)], ids=name_of
)
@pytest.mark.cpu
def test_an_exported_model_trains_after_saving_and_loading(device, strict, options):
    model = Block(make_layer(device, router_bias=True, **options))
    example, sizes = torch.randn(40, 16).to(device), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (example,), dynamic_shapes=sizes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    for tokens, exported in ((40, program.module()), (57, torch.export.load(file).module())):
        x, results = torch.randn(tokens, 16).to(device).requires_grad_(), []
        for module in (exported, model):
            output, loss = module(x)
            inputs = [x, *(module.get_parameter(name) for name, _ in model.named_parameters())]
            grads = torch.autograd.grad(output.square().sum() + 100 * loss, inputs)
            results.append([output, loss, *grads])
        for pair in zip(*results, strict=True):
            oracle.assert_close(*pair, 1e-4)


@pytest.mark.parametrize(("options", "top_k", "matrices"), [({}, 1, 2), (TOP_2, 2, 3)], ids=name_of)
@pytest.mark.cpu
def test_flops(device, options, top_k, matrices):
    layer = make_layer(device, capacity_factor=None, **options)
    x = torch.randn(40, 16).to(device).requires_grad_()
    forward = 2 * 40 * 16 * (4 + top_k * matrices * 24)
    with FlopCounterMode(display=False) as counter:
        output = layer(x).output
        assert counter.get_total_flops() == forward
        output.sum().backward()
    assert counter.get_total_flops() == 3 * forward


@pytest.mark.cpu
def test_flops_of_the_fused_experts(device):
    """The counter's hooks make a layer call its modules, so the test above does not reach these."""
    inputs = ffn_inputs((40, 16), 24, 4, device, FP32, "swiglu")
    routing = packed(*random_choices((40,), 4, 3, device), 4)
    with FlopCounterMode(display=False) as counter:
        sk.expert_ffn(routing=routing, activation="swiglu", **inputs).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 40 * 3 * 16 * 24 * 3


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def test_the_loss_alone_under_a_dispatch_mode(device):
    layer, x = make_layer(device), torch.randn(40, 16).to(device)
    expected = torch.autograd.grad(layer(x).loss, layer.router.weight)
    with Passing():
        layer(x).loss.backward()
    assert torch.equal(layer.router.weight.grad, *expected)
    assert layer.experts.w_in.grad is None


def nodes_behind(node):
    """All but those that accumulate a leaf's gradient."""
    if node is None or not node.next_functions:
        return set()
    return {node}.union(*(nodes_behind(parent) for parent, _ in node.next_functions))


@pytest.mark.kernels
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("options", [{}, TOP_2], ids=name_of)
def test_a_plain_layer_is_one_autograd_node(device, options, autocast):
    layer, x = make_layer(device, **options), torch.randn(2, 20, 16).to(device).requires_grad_()
    with torch.autocast(device.type, BF16, autocast):
        output, loss, _ = layer(x, residual=x)
    assert nodes_behind(output.grad_fn) == {output.grad_fn}
    assert output.grad_fn in nodes_behind(loss.grad_fn)


def bytes_saved(layer, x):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(x)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("activation", "top_k", "dropout"), [*((a, 1, 0) for a in ACTIVATIONS), ("swiglu", 2, 0.1)]
)
@pytest.mark.cpu
def test_backward_keeps_only_x_and_the_pre_activation(device, activation, top_k, dropout):
    options = {"activation": activation, "top_k": top_k, "dropout": dropout}
    layer, x = layer_and_input((128, 64), 128, 4, device, BF16, **options)
    per_token = (bytes_saved(layer, x) - bytes_saved(layer, x[:64].clone())) / 64
    large = 2 * (64 + top_k * layer.experts.w_in.shape[1])
    logits, indices_and_gates = 4 * 4, 24 * top_k
    assert large <= per_token <= large + logits + indices_and_gates


@pytest.mark.parametrize("options", [{}, TOP_2], ids=name_of)
def test_saved_tensors_may_be_moved_and_come_back_as_copies(device, options):
    layer, x = make_layer(device, **options), torch.randn(40, 16).to(device).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.device, tensor.detach().cpu().clone()), lambda s: s[1].to(s[0])
    ):
        moved = grads_of(layer, x)
    torch.testing.assert_close(moved, grads_of(layer, x))

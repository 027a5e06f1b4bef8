"""Routes the caller's own choices, and compares the step with the oracle."""

import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.steps import assert_routing


def check_choices(expert, gate, experts, **options):
    x = torch.randn(*expert.shape[:-1], 8).to(expert.device).requires_grad_()
    routing = sk.route_choices(expert, gate, experts, **options)
    x64, gate64 = oracle.leaf(x), oracle.leaf(gate)
    expected = oracle.route_choices(expert, gate64, experts, **options)
    assert_routing(routing, expected)
    assert routing.shape == tuple(expert.shape[:-1])

    scales = torch.randn(*expected.buffer_shape, 8)
    y = sk.combine(sk.dispatch(x, routing) * scales.to(x), routing)
    expected_y = oracle.combine(oracle.dispatch(x64, expected) * scales, expected).view(y.shape)
    oracle.assert_close(y, expected_y, 1e-4, "y", floor=0.01)
    grads = [torch.randn(y.shape), torch.randn(routing.gate.shape)]
    actual = torch.autograd.grad([y, routing.gate], [x, gate], [grad.to(x) for grad in grads])
    wanted = torch.autograd.grad(
        [expected_y, expected.gate], [x64, gate64], [grad.double() for grad in grads]
    )
    for name, grad, wanted_grad in zip(("x", "gate"), actual, wanted, strict=True):
        oracle.assert_close(grad, wanted_grad, oracle.tolerance(grad.dtype), name, floor=0.1)
    assert not actual[1].flatten()[routing.expert.flatten() < 0].any()
    return routing

"""Runs a whole routing step, and compares every value and gradient with the oracle."""

import torch

import switch_kernels as sk
from tests.support import oracle

BF16, FP16, FP32 = DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PAIRS = [(first, second) for first in DTYPES for second in DTYPES]
INDICES = ("expert", "slot", "token", "counts", "kept", "offsets")
VALUES = ("gate", "logits", "prob_sum", "aux_loss", "z_loss")


def name_of(value):
    """A readable test id."""
    if isinstance(value, dict):
        return ",".join(f"{key}={name_of(item)}" for key, item in value.items())
    return str(value).removeprefix("torch.")


def router_inputs(shape, experts, device, x_dtype=FP32, weight_dtype=None):
    """x, and a weight that gives logits of about unit size."""
    x = torch.randn(shape).to(device, x_dtype)
    weight = torch.randn(experts, shape[-1]) / shape[-1] ** 0.5
    return x.requires_grad_(), weight.to(device, weight_dtype or x_dtype).requires_grad_()


def logits_for(choices, experts, device):
    """Logits under which token t chooses expert `choices[t]`."""
    return torch.nn.functional.one_hot(torch.as_tensor(choices), experts).float().to(device)


def read_noise(shape, device, jitter, seed):
    """The factors that jitter draws under this seed: the logits of ones under an identity."""
    torch.manual_seed(seed)
    ones, identity = torch.ones(shape, device=device), torch.eye(shape[-1], device=device)
    return sk.route(ones, identity, jitter=jitter, capacity=1).logits.view(shape).cpu()


def next_noise(x, jitter):
    """The factors that the next call with this jitter will draw for x."""
    if not jitter:
        return 1
    seed = int(torch.randint(2**31, ()))
    noise = read_noise(x.shape, x.device, jitter, seed)
    torch.manual_seed(seed)
    return noise


def assert_routing(routing, expected):
    assert (routing.capacity, routing.top_k) == (expected.capacity, expected.top_k)
    assert routing.expert.shape == routing.slot.shape == expected.gate.shape
    assert routing.token.shape == expected.buffer_shape
    for name in INDICES:
        assert getattr(routing, name).dtype == torch.int32
        assert getattr(routing, name).flatten().tolist() == getattr(expected, name), name
    for name in VALUES:
        if getattr(expected, name) is None:
            assert getattr(routing, name) is None, name
            continue
        assert getattr(routing, name).dtype == FP32
        oracle.assert_close(getattr(routing, name), getattr(expected, name), 1e-4, name, floor=0.1)


def check_step(
    x, weight, bias=None, *, fused=True, residual=None, lay_out=None, jitter=0, **options
):
    """Without a weight, x holds the logits. `lay_out` gives a new tensor its strides."""
    lay_out = lay_out or (lambda tensor: tensor)
    noise = next_noise(x, jitter)
    if weight is None:
        routing = sk.route_logits(x, **options)
        buffer = sk.dispatch(x, routing)
    elif fused:
        buffer, routing = sk.route_and_dispatch(x, weight, bias, jitter=jitter, **options)
    else:
        routing = sk.route(x, weight, bias, jitter=jitter, **options)
        buffer = sk.dispatch(x, routing)
    used = (routing.token >= 0).unsqueeze(-1)
    width = x.shape[-1] if residual is None else residual.shape[-1]
    expert_out = torch.randn(*routing.token.shape, width).to(buffer)
    expert_out = lay_out(expert_out.where(used, torch.nan)).requires_grad_()
    y = sk.combine(expert_out, routing, residual)

    inputs = {"x": x, "weight": weight, "bias": bias, "out": expert_out, "residual": residual}
    inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
    twins = {name: oracle.leaf(tensor) for name, tensor in inputs.items()}
    logits = twins["x"] * noise
    if weight is not None:
        logits = oracle.logits(logits, twins["weight"], twins.get("bias"), options.get("mask"))
    expected = oracle.route(logits, routing, **options)
    expected_buffer = oracle.dispatch(twins["x"], expected)
    expected_y = oracle.combine(twins["out"], expected, twins.get("residual"))

    assert_routing(routing, expected)
    torch.testing.assert_close(
        buffer.cpu(), expected_buffer.to(buffer.dtype), rtol=0, atol=0, equal_nan=True
    )
    assert y.shape == (*x.shape[:-1], width)
    assert y.dtype == torch.promote_types(buffer.dtype, (y if residual is None else residual).dtype)
    tolerance = oracle.tolerance(*(tensor.dtype for tensor in inputs.values()))
    oracle.assert_close(y, expected_y.view(y.shape), tolerance, "y", floor=0.01)

    # The losses' weights grow with T, so that every term is a visible part of the gradients.
    outputs = [buffer, y, *(getattr(routing, name) for name in VALUES)]
    grads = [torch.randn(output.shape).to(output) for output in outputs]
    grads[0] = grads[0].where(used, torch.nan)
    grads[3] /= routing.logits.shape[1] ** 0.5
    grads[5:] = [grad * len(routing.gate) / 8 for grad in grads[5:]]
    inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    pairs = [(out, lay_out(grad)) for out, grad in zip(outputs, grads, strict=True)]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    actual = torch.autograd.grad([p[0] for p in pairs], inputs.values(), [p[1] for p in pairs])
    wanted = torch.autograd.grad(
        [expected_buffer, expected_y.view(y.shape), *(getattr(expected, name) for name in VALUES)],
        [twins[name] for name in inputs],
        [grad.cpu().double() for grad in grads],
    )
    for name, grad, wanted_grad in zip(inputs, actual, wanted, strict=True):
        assert grad.dtype == inputs[name].dtype
        if x.isfinite().all() or name in ("out", "residual") or wanted_grad.isfinite().all():
            terms = routing.gate.numel() ** 0.5 if name in ("weight", "bias") else 1
            floor = 0.5 * terms if grad.numel() < 16 else 0.01
            oracle.assert_close(grad, wanted_grad, tolerance, f"grad of {name}", floor)
        else:
            assert not grad.isfinite().all(), f"grad of {name} hides a non-finite token"
    return routing

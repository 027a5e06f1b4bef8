"""Runs `expert_ffn` or a `SwitchLayer`, and compares every value and gradient with the oracle."""

import dataclasses

import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.steps import FP32, assert_routing, next_noise

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "swiglu")
ROUTING_OPTIONS = ("capacity_factor", "capacity", "group_size", "priority")
CHOICE_OPTIONS = ("top_k", "score", "normalize")


def ffn_inputs(shape, hidden, experts, device, dtype, activation="relu", *, bias=False, out=None):
    """`expert_ffn`'s tensors by name, of sizes that keep every product near one."""
    width = shape[-1]
    out, first = out or width, hidden * (2 if activation == "swiglu" else 1)
    inputs = {
        "x": torch.randn(shape),
        "w_in": torch.randn(experts, first, width) / width**0.5,
        "w_out": torch.randn(experts, out, hidden) / hidden**0.5,
    }
    if bias:
        inputs |= {"b_in": torch.randn(experts, first), "b_out": torch.randn(experts, out)}
    if activation == "relu":  # on a grid the sums are exact, so that rounding cannot cross the kink
        for name in inputs.keys() & {"x", "w_in", "b_in"}:
            inputs[name] = (inputs[name] * 32).round().clamp(-127, 127) / 32
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in inputs.items()}


def random_choices(shape, experts, top_k, device):
    """Distinct experts and gates between 0.25 and 1.25, for tokens of this leading shape."""
    expert = torch.rand(*shape, experts).argsort(-1)[..., :top_k].contiguous()
    return expert.to(device), (torch.rand(*shape, top_k) + 0.25).to(device).requires_grad_()


def packed(expert, gate, experts, **options):
    options = {"capacity_factor": None, "layout": "packed", **options}
    return sk.route_choices(expert, gate, experts, **options)


def compute_dtype(x):
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


@torch.no_grad()
def next_kept_units(inputs, routing, activation, dropout):
    """The `[T, k, f]` hidden units that the next call will keep, seen through an identity."""
    x, w_in, w_out = (inputs[name] for name in ("x", "w_in", "w_out"))
    experts, _, hidden = w_out.shape
    identity = torch.eye(hidden).to(w_out).repeat(experts, 1, 1)
    options = {"b_in": w_in.new_ones(w_in.shape[:2]), "activation": activation, "dropout": dropout}
    seed, kept = int(torch.randint(2**31, ())), []
    for only in torch.eye(routing.top_k, device=x.device):
        gate = only.repeat(len(routing.gate), 1).view(routing.gate.shape)
        torch.manual_seed(seed)
        one_choice = dataclasses.replace(routing, gate=gate)
        y = sk.expert_ffn(torch.zeros_like(x), one_choice, w_in, identity, **options)
        kept.append(y.view(-1, hidden).cpu() != 0)
    torch.manual_seed(seed)
    return torch.stack(kept, 1)


def _compare(outputs, expected, inputs, twins, routing, lay_out):
    """The first output is y, and a second one is a loss."""
    y, narrow = outputs[0], compute_dtype(inputs["x"])
    assert y.dtype == torch.promote_types(narrow, inputs.get("residual", y.to(narrow)).dtype)
    tolerance = oracle.tolerance(narrow, *(tensor.dtype for tensor in inputs.values()))
    # Narrow or few rows leave single sums to be compared, and those may cancel.
    few = min(*inputs["w_out"].shape[1:], inputs["x"].shape[-1], sum(routing.kept)) < 8
    oracle.assert_close(y, expected[0], tolerance, "y", floor=1 if few else 0.01)

    grads = [torch.randn(y.shape).to(y), torch.tensor(len(routing.gate) / 8, device=y.device)]
    if "residual" not in inputs:  # then nothing may read the gradient of a token without a row
        slot = torch.tensor(routing.slot).view(*y.shape[:-1], routing.top_k)
        grads[0] = grads[0].where((slot >= 0).any(-1, keepdim=True).to(y.device), torch.nan)
    grads[0] = lay_out(grads[0])
    used = [at for at, output in enumerate(outputs) if output.requires_grad]
    outputs, expected, grads = ([items[at] for at in used] for items in (outputs, expected, grads))
    names = [name for name, tensor in inputs.items() if tensor.requires_grad]
    with torch.autocast(y.device.type, enabled=False):
        actual = torch.autograd.grad(outputs, [inputs[name] for name in names], grads)
    wanted = torch.autograd.grad(
        expected, [twins[name] for name in names], [grad.cpu().double() for grad in grads]
    )
    for name, grad, wanted_grad in zip(names, actual, wanted, strict=True):
        assert grad.dtype == inputs[name].dtype
        terms = {"gate": y.shape[-1], "x": 1, "residual": 0}.get(name, max(routing.kept))
        if name.startswith("router"):
            terms = y.numel()
        floor = terms**0.5 if few or grad.numel() < 16 else 0.01
        oracle.assert_close(grad, wanted_grad, tolerance, f"grad of {name}", floor)
        if name in ("w_in", "w_out", "b_in", "b_out"):
            assert not grad[torch.tensor(routing.kept) == 0].any(), f"{name} of an idle expert"
    return dict(zip(names, actual, strict=True)) | {"y": y}


def check_ffn(inputs, expert, gate, activation="relu", *, dropout=0.0, lay_out=None, **options):
    """Returns y and the gradients by name. `options` go to `route_choices`."""
    options = {"capacity_factor": None, "layout": "packed", **options}
    routing = sk.route_choices(expert, gate, len(inputs["w_in"]), **options)
    kept = None
    if dropout:
        kept = next_kept_units(inputs, routing, activation, dropout).double() / (1 - dropout)
    y = sk.expert_ffn(routing=routing, activation=activation, dropout=dropout, **inputs)

    twins, gate64 = {name: oracle.leaf(t) for name, t in inputs.items()}, oracle.leaf(gate)
    expected = oracle.route_choices(expert, gate64, len(inputs["w_in"]), **options)
    assert_routing(routing, expected)
    expected_y = oracle.expert_ffn(routing=expected, activation=activation, kept=kept, **twins)
    inputs, twins = inputs | {"gate": gate}, twins | {"gate": gate64}
    return _compare([y], [expected_y], inputs, twins, expected, lay_out or (lambda t: t))


def layer_and_input(shape, hidden, experts, device, dtype=FP32, **options):
    """A layer with `ffn_inputs`' weights, a router with logits near one and visible losses."""
    options = {"aux_loss_weight": 0.5, "z_loss_weight": 0.25, **options}
    layer = sk.SwitchLayer(shape[-1], hidden, experts, device=device, dtype=dtype, **options)
    activation, bias = options.get("activation", "relu"), options.get("expert_bias", False)
    weights = ffn_inputs(shape, hidden, experts, device, dtype, activation, bias=bias)
    x = weights.pop("x")
    layer.experts.load_state_dict(weights)
    sizes = {"weight": shape[-1] ** -0.5, "bias": 0.5, "choice_bias": 0.5 / experts}
    for name, tensor in layer.router.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape) * sizes[name])
    return layer, x


def check_layer(layer, x, mask=None, residual=None, *, lay_out=None):
    """For a layer in training mode and without dropout. Returns its routing."""
    noise = next_noise(x, layer.jitter)
    y, loss, routing = layer(x, mask, residual)

    inputs = {"x": x, **dict(layer.experts.named_parameters())}
    inputs |= {} if residual is None else {"residual": residual}
    router = dict(layer.router.named_parameters(prefix="router"))
    twins, router64 = ({n: oracle.leaf(t) for n, t in d.items()} for d in (inputs, router))
    options = {name: getattr(layer, name) for name in ROUTING_OPTIONS + CHOICE_OPTIONS}
    if layer.capacity is None and layer.capacity_factor is None:
        options |= {"group_size": None, "priority": "position"}
    choice_bias = layer.state_dict().get("router.choice_bias")
    logits = oracle.logits(twins["x"] * noise, *router64.values(), mask=mask)
    expected = oracle.route(
        logits, routing, mask=mask, layout="packed", choice_bias=choice_bias, **options
    )
    assert_routing(routing, expected)
    expected_loss = layer.aux_loss_weight * expected.aux_loss
    expected_loss = expected_loss + layer.z_loss_weight * expected.z_loss
    oracle.assert_close(loss, expected_loss, 1e-4, "loss", floor=0.01)
    expected_y = oracle.expert_ffn(routing=expected, activation=layer.experts.activation, **twins)
    inputs, twins, lay_out = inputs | router, twins | router64, lay_out or (lambda t: t)
    _compare([y, loss], [expected_y, expected_loss], inputs, twins, expected, lay_out)
    return routing

"""`python -m switch_kernels`: describes this installation and checks it against the reference."""

import math
import platform
import sys
from importlib import metadata
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import switch_kernels as sk
from switch_kernels.runtime import backend

_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}


class _Case(NamedTuple):
    """A routing step, or a step of a whole SwiGLU layer."""

    tokens: int
    width: int
    experts: int
    top_k: int = 1
    jitter: float = 0.0
    layer: bool = False

    def __str__(self) -> str:
        return (
            f"{'layer' if self.layer else 'routing':<7} T={self.tokens:<5} d={self.width:<4} "
            f"N={self.experts:<3} k={self.top_k} jitter={self.jitter:<4}"
        )


_SMALL = [_Case(150, 64, 8), _Case(40, 64, 160), _Case(20, 64, 4, top_k=2, layer=True)]
_LARGE = [  # these reach the large tiles, and only a GPU runs them
    _Case(16384, 1024, 64, jitter=0.01),
    _Case(16384, 1024, 8, jitter=0.01, layer=True),
    _Case(8192, 512, 128, top_k=8, layer=True),
]


def _describe(device: torch.device) -> None:
    print(f"switch_kernels  {sk.__version__}")
    print(f"Python          {platform.python_version()}")
    print(f"torch           {torch.__version__} (CUDA {torch.version.cuda or 'none'})")
    print(
        f"Triton          {next((d.version for d in metadata.distributions(name='triton')), None)}"
    )
    print(f"device          {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}")
    try:
        extension = backend.extension()
        print(f"extension       CUDA {extension.cuda_version}, for {extension.targets}")
    except RuntimeError as error:
        print(f"extension       {error}")
    print(f"implementation  {sk.implementation(device)}")


def _inputs(case: _Case) -> list[Tensor]:
    """x, the router's weight and the experts' two, of sizes that keep each product near one."""
    width, experts = case.width, case.experts
    shapes: list[tuple[int, ...]] = [(case.tokens, width), (experts, width)]
    shapes += [(experts, 2 * width, width), (experts, width, width)] if case.layer else []
    x, *weights = (torch.randn(shape) for shape in shapes)
    return [x, *(weight / width**0.5 for weight in weights)]


def _results(y: Tensor, routing: sk.Routing, inputs: list[Tensor]) -> list[Tensor]:
    loss = y.double().square().sum() / 2 + routing.aux_loss + routing.z_loss
    return [y, routing.aux_loss, *torch.autograd.grad(loss, inputs)]


def _step(case: _Case, inputs: list[Tensor]) -> tuple[sk.Routing, list[Tensor]]:
    torch.manual_seed(0)
    x, *weights = inputs
    options: dict[str, Any] = {"top_k": case.top_k, "jitter": case.jitter, "capacity_factor": 1.0}
    if case.layer:
        sizes = (case.width, case.width, case.experts)
        layer = sk.SwitchLayer(*sizes, activation="swiglu", device="meta", **options)
        parameters = dict(zip(layer.state_dict(), weights, strict=True))
        y, _, routing = torch.func.functional_call(layer, parameters, (x, None, x))
    else:
        buffer, routing = sk.route_and_dispatch(x, weights[0], layout="packed", **options)
        y = sk.combine(buffer, routing, residual=x)
    return routing, _results(y, routing, inputs)


def _noise(case: _Case, device: torch.device) -> Tensor:
    """The factors that `_step` draws: the logits of ones under an identity."""
    torch.manual_seed(0)
    ones = torch.ones(case.tokens, case.width, device=device)
    identity = torch.eye(case.width, device=device)
    return cast(Tensor, sk.route(ones, identity, jitter=case.jitter, capacity=1).logits)


def _error(case: _Case, device: torch.device, dtype: torch.dtype) -> float:
    """The worst relative error against the reference in float64; infinite if repeats differ."""
    torch.manual_seed(0)
    inputs = [tensor.to(device, dtype).requires_grad_() for tensor in _inputs(case)]
    routing, actual = _step(case, inputs)
    for _ in range(10 if device.type == "cuda" else 1):
        if not all(map(torch.equal, actual, _step(case, inputs)[1])):
            return math.inf

    inputs = x, weight, *experts = [tensor.detach().double().requires_grad_() for tensor in inputs]
    logits = (x * _noise(case, device) if case.jitter else x) @ weight.T
    seen = cast(Tensor, routing.logits)
    rounded = logits + (seen - logits).detach()  # so that near-ties fall the same way
    wanted = sk.reference.route_logits(
        rounded, top_k=case.top_k, capacity_factor=1.0, layout="packed"
    )
    if not torch.equal(routing.slot, wanted.slot):
        return math.inf
    if case.layer:
        y = sk.reference.expert_ffn(x, wanted, *experts, activation="swiglu", residual=x)
    else:
        y = sk.reference.combine(sk.reference.dispatch(x, wanted), wanted, residual=x)
    pairs = zip([seen, *actual], [logits, *_results(y, wanted, inputs)], strict=True)
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def main() -> int:
    """Returns the exit status: 1 if a check fails."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _describe(device)
    if sk.implementation(device) == "reference":
        print("There is no GPU, so the checks below test the reference and not the kernels.")
    checks = [(case, dtype) for dtype in _TOLERANCES for case in _SMALL]
    checks += [(case, torch.bfloat16) for case in _LARGE if device.type == "cuda"]
    failed = False
    for case, dtype in checks:
        error = _error(case, device, dtype)
        verdict = "ok" if error <= _TOLERANCES[dtype] else "FAILED"
        failed |= verdict != "ok"
        print(f"{dtype!s:<15} {case}  error {error:.1e}  {verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

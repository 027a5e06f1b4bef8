"""`python -m switch_kernels`: describes this installation and checks it against the reference."""

import platform
import sys
from importlib import metadata
from types import ModuleType

import torch
from torch import Tensor

import switch_kernels as sk
from switch_kernels.runtime import backend

_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}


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


def _step(api: ModuleType, x: Tensor, weight: Tensor) -> list[Tensor]:
    buffer, routing = api.route_and_dispatch(x, weight, capacity_factor=1.0)
    y = api.combine(buffer, routing, residual=x)
    loss = y.square().sum() / 2 + routing.aux_loss + routing.z_loss
    return [routing.slot, y, routing.aux_loss, *torch.autograd.grad(loss, (x, weight))]


def _error(device: torch.device, dtype: torch.dtype, tokens: int, experts: int) -> float:
    """The worst relative error of a routing step, against the reference in float64."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(rows, 64, generator=generator) / 3 for rows in (tokens, experts)]
    actual = _step(sk, *(t.to(device, dtype).detach().requires_grad_() for t in inputs))
    expected = _step(sk.reference, *(t.to(dtype).double().requires_grad_() for t in inputs))
    if not torch.equal(actual[0].cpu(), expected[0]):
        return float("inf")
    pairs = zip(actual[1:], expected[1:], strict=True)
    return torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()


def main() -> int:
    """Returns the exit status: 1 if a check fails."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _describe(device)
    if sk.implementation(device) == "reference":
        print("There is no GPU, so the checks below test the reference and not the kernels.")
    failed = False
    for dtype, tolerance in _TOLERANCES.items():
        for tokens, experts in ((20, 8), (150, 8), (40, 160)):
            error = _error(device, dtype, tokens, experts)
            verdict = "ok" if error <= tolerance else "FAILED"
            failed |= verdict != "ok"
            print(f"{dtype!s:<15} T={tokens:<4} N={experts:<4} error {error:.1e}  {verdict}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

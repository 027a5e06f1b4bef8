"""Compares a patched module with a stock one."""

import torch

from tests.support import oracle


def assert_same_gradients(patched, stock, tolerance=1e-3):
    """No gradient counts as zero in stock, whose idle experts get none."""
    for (name, ours), theirs in zip(patched.named_parameters(), stock.parameters(), strict=True):
        if theirs.grad is None:
            assert ours.grad is None or not ours.grad.any(), name
        else:
            oracle.assert_close(ours.grad, theirs.grad, tolerance, name, floor=1e-3)


def assert_same_step(patched, stock, *inputs, tolerance=1e-3):
    """The same output, and the same gradients for the parameters and the float inputs."""
    results = []
    for module in (patched, stock):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        output = module(*leaves)
        output.float().sin().sum().backward()
        results.append([output, *(x.grad for x in leaves if x.requires_grad)])
    for index, (ours, theirs) in enumerate(zip(*results, strict=True)):
        assert ours.dtype == theirs.dtype
        oracle.assert_close(ours, theirs, tolerance, f"result {index}", floor=1e-3)
    assert_same_gradients(patched, stock, tolerance)


def assert_same_generation(patched, stock, **options):
    options |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (model.eval().generate(**options) for model in (patched, stock))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=2e-4)

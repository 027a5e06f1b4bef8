import pytest


@pytest.fixture
def fused(monkeypatch):
    """The activation of each call that patched modules make to `expert_ffn`."""
    import switch_kernels as sk
    from switch_kernels.hf import interface, switch_experts

    calls = []

    def expert_ffn(*args, **options):
        calls.append(options["activation"])
        return sk.expert_ffn(*args, **options)

    for module in (interface, switch_experts):
        monkeypatch.setattr(module, "expert_ffn", expert_ffn)
    return calls

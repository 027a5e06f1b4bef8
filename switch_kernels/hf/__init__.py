"""Makes Hugging Face SwitchTransformers models use the kernels. Needs the `hf` extra."""

from typing import TypeVar

from torch import nn

from switch_kernels.hf.router_loss import add_router_loss as add_router_loss

Model = TypeVar("Model", bound=nn.Module)

_OLDEST = "5.18"  # 5.0 to 5.17 do not enforce expert capacity, and 4.x has other blocks


def patch_model(model: Model) -> Model:
    """Switches every sparse MLP in `model` to the kernels, in place, and returns the model.

    Modules and parameters keep their names and identities. On an error, nothing has changed.
    """
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__).release < Version(_OLDEST).release:
        raise RuntimeError(
            f"patch_model needs transformers {_OLDEST} or later, found {transformers.__version__}"
        )
    from switch_kernels.hf import blocks

    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    found = {name: m for name, m in model.named_modules() if isinstance(m, blocks.StockMLP)}
    if not found:
        raise ValueError(f"model ({type(model).__name__}) has no SwitchTransformersSparseMLP")
    for name, block in found.items():
        blocks.check_block(name or "model", block)
    for block in found.values():
        blocks.patch_block(block)
    return model

"""Makes Hugging Face mixture-of-experts models use the kernels. Needs the `hf` extra.

Importing this registers `experts_implementation="switch_kernels"` with transformers.
"""

import contextlib
from types import ModuleType
from typing import TypeVar

from torch import nn

from switch_kernels.hf.router_loss import add_router_loss as add_router_loss

Model = TypeVar("Model", bound=nn.Module)

_OLDEST = "5.18"  # 5.0 to 5.17 do not enforce expert capacity, and 4.x has other blocks


def patch_model(model: Model) -> Model:
    """Switches the experts in `model` to the kernels, in place, and returns the model.

    It serves SwitchTransformers and every family that uses transformers' experts interface, as a
    whole model or a single block. Modules and parameters keep their names and identities. On an
    error, nothing has changed.
    """
    _patching().patch(model)
    return model


def unpatch_model(model: Model) -> Model:
    """Gives `model` its stock code back, in place, and returns the model."""
    _patching().unpatch(model)
    return model


class _UnsupportedVersion(RuntimeError):
    """The installed transformers is too old."""


def _patching() -> ModuleType:
    """The code that needs transformers. Importing it registers the experts implementation."""
    import transformers
    from packaging.version import Version

    if Version(transformers.__version__).release < Version(_OLDEST).release:
        raise _UnsupportedVersion(
            f"switch_kernels.hf needs transformers {_OLDEST} or later, "
            f"found {transformers.__version__}"
        )
    from switch_kernels.hf import patching

    return patching


with contextlib.suppress(ModuleNotFoundError, _UnsupportedVersion):  # `patch_model` reports these
    _patching()

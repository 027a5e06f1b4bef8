"""Lets a transformers model that holds `SwitchMLP` layers train as it did without them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from switch_kernels.nn.collect import collect
from switch_kernels.nn.mlp import SwitchMLP
from switch_kernels.nn.scope import current, open_scope
from switch_kernels.runtime import private

Model = TypeVar("Model", bound=nn.Module)


def add_router_loss(model: Model) -> Model:
    """Adds the routers' loss to the model's `.loss` in training, and masks its padding.

    It works in place, and returns the model. Call it after the layers are in place.
    """
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers PreTrainedModel, got {type(model).__name__}; call "
            "add_router_loss before wrapping the model, or use switch_kernels.collect"
        )
    stacks = list(_stacks(model, PreTrainedModel))
    if not stacks:
        raise ValueError(f"model ({type(model).__name__}) has no SwitchMLP")
    for stack in stacks:
        _WithMask.install(stack)
    _WithLoss.install(model)
    return model


def _stacks(model: nn.Module, kind: type) -> Iterator[nn.Module]:
    """The innermost models around the layers. An encoder and a decoder each have their own mask."""
    modules = dict(model.named_modules())
    for name in [name for name, module in modules.items() if isinstance(module, SwitchMLP)]:
        while not isinstance(modules[name], kind):
            name = name.rpartition(".")[0]
        yield modules[name]


class _Forward:
    """Takes the place of a model's `forward`. Unlike a closure, it can be copied and pickled."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.__wrapped__: Callable[..., Any] = model.forward  # Trainer reads the signature
        self.__name__ = "forward"
        self.names = list(inspect.signature(model.forward).parameters)

    @classmethod
    def install(cls, model: Any) -> None:
        if not isinstance(inspect.unwrap(model.forward, stop=lambda f: isinstance(f, cls)), cls):
            model.forward = cls(model)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.names, args, strict=False)), **kwargs}


class _WithMask(_Forward):
    """Gives the model's attention mask to its layers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, scope = self.by_name(args, kwargs), current.scope
        given, mask = inputs.get("attention_mask"), scope.mask
        tokens = inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        if isinstance(given, Tensor) and given.ndim == 2 and tokens is not None:
            mask = given[:, -tokens.shape[1] :] != 0  # the columns before these are in the cache
        elif given is not None and mask is None and self._needs_mask():
            raise ValueError(
                f"{type(self.model).__name__}'s attention_mask is not [batch, tokens], so it does "
                "not tell SwitchMLP which tokens are padding; call the model inside "
                "`with switch_kernels.collect(mask=real_tokens):`"
            )
        with open_scope(mask, scope.collection):
            return self.__wrapped__(*args, **kwargs)

    def _needs_mask(self) -> bool:
        """In eval without a capacity, padding has no effect on other tokens."""
        layers = [module for module in self.model.modules() if isinstance(module, SwitchMLP)]
        return any(layer.training or layer.eval_capacity_factor is not None for layer in layers)


class _ItemCount(Tensor):
    """Trainer's `num_items_in_batch`. A loss that was divided by it has this class too."""


class _WithLoss(_Forward):
    """Adds the layers' loss to the model's."""

    def __init__(self, model: Any) -> None:
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        super().__init__(model)
        causal = LOSS_MAPPING.get(getattr(model, "loss_type", None)) is ForCausalLMLoss
        self.shifts_labels = causal and not model.config.is_encoder_decoder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.model.training:
            return self.__wrapped__(*args, **kwargs)
        outer, items = current.scope, kwargs.get("num_items_in_batch")
        if items is not None:
            # Trainer passes it to every model that takes keywords, and only some divide by it.
            items = torch.as_tensor(items)
            kwargs["num_items_in_batch"] = items.as_subclass(_ItemCount)
        with collect(outer.mask) as routed:
            output = self.__wrapped__(*args, **kwargs)
        loss, router_loss = _task_loss(output), routed.loss
        if loss is None:
            if outer.collection is not None:
                outer.collection.add_loss(router_loss)
            elif router_loss.requires_grad and self._needs_loss():
                raise RuntimeError(
                    "the model is training but returned no loss, so its routers' loss would be "
                    "lost. Pass labels (Trainer holds them back with label smoothing or a "
                    "compute_loss_func), or call the model inside `with switch_kernels.collect() "
                    "as routed:` and add routed.loss to your loss"
                )
            return output
        router_loss = router_loss.to(loss.device)
        if isinstance(loss, _ItemCount) and items is not None:
            own = self._count_items(self.by_name(args, kwargs))
            router_loss = router_loss * own.to(loss.device) / items.to(loss.device)
        with private.plain_results():
            loss = loss + router_loss
        if isinstance(output, tuple):
            return (loss, *output[1:])
        output["loss"] = loss
        return output

    def _needs_loss(self) -> bool:
        return any(isinstance(m, SwitchMLP) and m.needs_loss for m in self.model.modules())

    def _count_items(self, inputs: dict[str, Any]) -> Tensor:
        """This batch's part of `num_items_in_batch`, counted as Trainer does."""
        labels = inputs.get("shift_labels")
        if labels is None:
            labels = inputs["labels"][..., 1:] if self.shifts_labels else inputs["labels"]
        return (labels != -100).sum()


def _task_loss(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        return output.get("loss")
    first = output[0] if isinstance(output, tuple) and output else None
    return first if isinstance(first, Tensor) and first.ndim == 0 else None

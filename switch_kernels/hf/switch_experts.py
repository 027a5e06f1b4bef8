"""The experts of a patched Switch block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.switch_transformers import modeling_switch_transformers as stock

from switch_kernels.functional import combine, dispatch, expert_ffn, grouped_linear, implementation
from switch_kernels.hf.activations import fused_name
from switch_kernels.hf.one_by_one import call_experts, with_zero_gradients
from switch_kernels.hf.stacking import Stack, alike, restacked
from switch_kernels.hf.switch_parts import can_bypass, find_parts, parameters_named
from switch_kernels.hf.switch_router import routing_from_mask
from switch_kernels.options import compute_dtype
from switch_kernels.routing import Routing

StockExperts = stock.SwitchTransformersExperts


class Grouped(NamedTuple):
    """All the experts as one."""

    w_in: Tensor
    w_out: Tensor
    act: nn.Module
    dropout: nn.Dropout


class Experts(stock.SwitchTransformersExperts):
    """Runs all experts at once if nothing could tell, on weights that lie side by side."""

    _stacks: tuple[Stack | None, ...] = (None, None)

    def forward(
        self, hidden_states: Tensor, selected_experts: Tensor, routing_weights: Tensor
    ) -> Tensor:
        """Takes stock's arguments. The block calls this only if something would notice."""
        routing = routing_from_mask(selected_experts, routing_weights)
        if routing is None:
            return StockExperts.forward(self, hidden_states, selected_experts, routing_weights)
        return self.run(hidden_states, routing)

    def run(self, x: Tensor, routing: Routing) -> Tensor:
        """Each token's gated output, in x's shape and dtype."""
        has_values = not (x.is_meta or torch.compiler.is_compiling())
        if has_values and implementation(x.device) == "reference":
            # Without kernels, grouping gains nothing and costs a pass over the idle experts.
            return with_zero_gradients(call_experts(self, x, routing), self, routing)
        grouped = self._grouped() if routing.counts.shape[0] == self.num_experts else None
        if grouped is None:
            return call_experts(self, x, routing)
        w_in, w_out, act, dropout = grouped
        activation, rate = fused_name(act), dropout.p if dropout.training else 0.0
        if activation is not None and w_in.dtype == w_out.dtype and rate < 1:
            output = expert_ffn(x, routing, w_in, w_out, activation=activation, dropout=rate)
        else:
            rows = dropout(act(grouped_linear(dispatch(x, routing), w_in, routing.offsets)))
            rows = grouped_linear(rows.to(compute_dtype(w_out)), w_out, routing.offsets)
            output = combine(rows, routing)
        return output if output.dtype == x.dtype else output.to(x.dtype)

    @torch.compiler.disable  # reads addresses
    def _grouped(self) -> Grouped | None:
        parts = find_parts(self)
        if parts is None or not can_bypass(parts):
            return None
        kinds = [parameters_named("weight", linears) for linears in (parts.wi, parts.wo)]
        pairs: list[Any] = list(zip(self._stacks, kinds, strict=True))
        if all(stack is not None and stack.holds(weights) for stack, weights in pairs):
            w_in, w_out = (stack.alias(weights) for stack, weights in pairs)
        elif all(map(alike, kinds)):
            w_in, w_out = map(torch.stack, kinds)
        else:
            return None
        return Grouped(w_in, w_out, parts.act[0], parts.dropout[0])

    def _own_weights(self) -> list[list[Tensor]]:
        """Every `wi` weight and every `wo` weight, or nothing if some layer is not stock's."""
        parts = find_parts(self)
        if parts is None or set(map(type, (*parts.wi, *parts.wo))) != {nn.Linear}:
            return []
        return [parameters_named("weight", linears) for linears in (parts.wi, parts.wo)]

    def stack_weights(self) -> None:
        """Puts each kind of weight into one allocation, unless it is there or cannot be."""
        if kinds := self._own_weights():
            self._stacks = tuple(map(restacked, kinds, self._stacks))

    def _owns_memory(self) -> bool:
        """False once something else, such as FSDP, has put the weights where it needs them."""
        kinds = self._own_weights()
        return bool(kinds) and all(
            weights[0].is_meta or (stack is not None and stack.holds(weights))
            for weights, stack in zip(kinds, self._stacks, strict=True)
        )

    # Moving, casting, copying and loading with assign=True all give the weights new memory.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        owned = self._owns_memory()
        super()._apply(fn, recurse)
        if owned:
            self.stack_weights()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_stacks": (None, None), "_restack": self._owns_memory()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.restack_if_owed()

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restack = self._owns_memory()  # read once the children have loaded
        super()._load_from_state_dict(*args)

    def restack_if_owed(self) -> None:
        """Stacks the weights if they were stacked before they were copied or loaded."""
        if self.__dict__.pop("_restack", False):
            self.stack_weights()

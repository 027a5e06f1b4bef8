"""Subclasses of the stock sparse MLP's modules. Patching changes a module's class to these."""

from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.switch_transformers import modeling_switch_transformers as stock

from switch_kernels import checks
from switch_kernels.functional import combine, grouped_linear, route_and_dispatch
from switch_kernels.hf.stacking import Stack, stacked
from switch_kernels.options import compute_dtype
from switch_kernels.routing import Routing

StockMLP = stock.SwitchTransformersSparseMLP

_LINEARS = ("wi", "wo")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")


class Router(stock.SwitchTransformersTop1Router):
    """Returns the packed buffer, the routing and, third as transformers records it, the logits."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Routing, Tensor]:
        _check_bypassed("router.classifier", self.classifier, nn.Linear)
        rows, routing = route_and_dispatch(
            hidden_states,
            self.classifier.weight,
            self.classifier.bias,
            jitter=self.jitter_noise if self.training else 0.0,
            capacity=self.expert_capacity,
            group_size=hidden_states.shape[-2],
            layout="packed",
        )
        return rows, routing, routing.logits.view(*routing.shape, self.num_experts)


class Experts(stock.SwitchTransformersExperts):
    """Runs all experts in two grouped matmuls, on weights that lie side by side in memory."""

    _stacks: tuple[Stack | None, ...] = (None, None)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        w_in, w_out = self._stacked_weights()
        first = self["expert_0"]
        hidden = first.dropout(first.act(grouped_linear(rows, w_in, offsets)))
        return grouped_linear(hidden.to(compute_dtype(w_out)), w_out, offsets)

    @torch.compiler.disable  # reads addresses
    def _stacked_weights(self) -> list[Tensor]:
        # An adapter or a hook added after the patch would be skipped without a word. This runs on
        # every call, for every expert, so it loops in C and looks closer only if it must.
        experts, linears = self._modules.values(), _linears(self)
        modules = [*experts, *linears[0], *linears[1]]
        if set(map(type, modules)) != {stock.SwitchTransformersDenseActDense, nn.Linear} or any(
            any(map(attrgetter(hooks), modules)) for hooks in _HOOKS
        ):
            _check_experts("experts", self)
        return list(map(stacked, map(_weights, linears), self._stacks))

    def stack_weights(self) -> None:
        """Puts each kind of weight into one allocation, unless it is there or cannot be."""
        stacks = []
        for weights, stack in zip(map(_weights, _linears(self)), self._stacks, strict=True):
            first = weights[0]
            if stack is None or not stack.holds(weights):
                shared = first.is_cpu and first.is_shared()  # with other processes
                stack = None if first.is_meta or shared or not _alike(weights) else Stack(weights)
            stacks.append(stack)
        self._stacks = tuple(stacks)

    def _owns_memory(self) -> bool:
        """False once something else, such as FSDP, has put the weights where it needs them."""
        linears = _linears(self)
        if any(type(linear) is not nn.Linear for kind in linears for linear in kind):
            return False
        return all(
            weights[0].is_meta or (stack is not None and stack.holds(weights))
            for weights, stack in zip(map(_weights, linears), self._stacks, strict=True)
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
        _restack(self)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._restack = self._owns_memory()  # read once the children have loaded
        super()._load_from_state_dict(*args)


class SparseMLP(stock.SwitchTransformersSparseMLP):
    """Route and dispatch, the experts, and combine."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        rows, routing, _ = self.router(hidden_states)
        return combine(self.experts(rows, routing.offsets), routing).to(hidden_states.dtype)


def _restack(experts: Experts, _incompatible_keys: Any = None) -> None:
    if experts.__dict__.pop("_restack", False):
        experts.stack_weights()


def _linears(experts: nn.Module) -> list[list[Any]]:
    """Every expert's `wi`, and every expert's `wo`."""
    try:
        children = list(map(attrgetter("_modules"), experts._modules.values()))
        return [list(map(itemgetter(name), children)) for name in _LINEARS]
    except KeyError:
        _check_experts("experts", experts)  # names the wrapped one
        raise


def _weights(linears: list[Any]) -> list[Tensor]:
    try:
        return list(map(itemgetter("weight"), map(attrgetter("_parameters"), linears)))
    except KeyError:  # a plain attribute, as under DataParallel
        return [linear.weight for linear in linears]


def _alike(weights: list[Tensor]) -> bool:
    kinds = {(type(w), w.shape, w.dtype, w.device) for w in weights}
    return len(kinds) == 1 and type(weights[0]) is nn.Parameter


def _refuse(name: str, reason: str) -> None:
    raise ValueError(f"switch_kernels cannot run {name}: {reason}")


def _check_stock(name: str, module: nn.Module, *classes: type) -> None:
    if type(module) not in classes:
        found = f"{type(module).__module__}.{type(module).__name__}"
        _refuse(name, f"it is a {found}, and only a plain {classes[0].__name__} can be kept")
    # accelerate replaces `forward` to move inputs, which is harmless unless it also offloads.
    hook = getattr(module, "_hf_hook", None)
    if getattr(hook, "offload", False):
        _refuse(name, "its weights are offloaded")
    if "forward" in vars(module) and hook is None:
        _refuse(name, "its forward method has been replaced")


def _check_bypassed(name: str, module: nn.Module, kind: type) -> None:
    """The kernels read this module's weights and never call it."""
    _check_stock(name, module, kind)
    if any(getattr(module, hooks) for hooks in _HOOKS):
        _refuse(name, "it has hooks, which would not be called")


def _check_experts(name: str, experts: nn.Module) -> None:
    for key, expert in experts.named_children():
        _check_bypassed(f"{name}.{key}", expert, stock.SwitchTransformersDenseActDense)
        for linear in _LINEARS:
            _check_bypassed(f"{name}.{key}.{linear}", getattr(expert, linear), nn.Linear)


def check_block(name: str, block: Any) -> None:
    """Raises unless the patched block would compute what this one does."""
    _check_stock(name, block, StockMLP, SparseMLP)
    _check_stock(f"{name}.router", block.router, stock.SwitchTransformersTop1Router, Router)
    _check_bypassed(f"{name}.router.classifier", block.router.classifier, nn.Linear)
    checks.count(f"{name}.router.expert_capacity", block.router.expert_capacity)
    checks.count(f"{name}.router.num_experts", block.router.num_experts, most=checks.MAX_EXPERTS)
    name, experts = f"{name}.experts", block.experts
    _check_stock(name, experts, stock.SwitchTransformersExperts, Experts)
    _check_experts(name, experts)
    if list(experts) != [f"expert_{index}" for index in range(block.router.num_experts)]:
        _refuse(name, f"it must hold expert_0 to expert_{block.router.num_experts - 1}, in order")
    for weights in (*map(_weights, _linears(experts)), [block.router.classifier.weight]):
        if not _alike(weights) or weights[0].dtype not in checks.FLOATS:
            _refuse(name, "the weights must be plain 16-, 32- or 64-bit floats of one kind")
    if any(len(list(expert.parameters())) != 2 for expert in experts.values()):
        _refuse(name, "an expert has parameters besides wi.weight and wo.weight")
    if len({(repr(expert.act), repr(expert.dropout)) for expert in experts.values()}) > 1:
        _refuse(name, "the experts differ in activation or dropout")


def patch_block(block: Any) -> None:
    """Patches a checked block. Hooks on the three modules stay."""
    if type(block.experts) is not Experts:
        block.experts.register_load_state_dict_post_hook(_restack)
    for module, kind in ((block, SparseMLP), (block.router, Router), (block.experts, Experts)):
        module.__class__ = kind
        if hasattr(module, "_old_forward"):  # what accelerate's `forward` calls
            module._old_forward = kind.forward.__get__(module)
    block.experts.stack_weights()

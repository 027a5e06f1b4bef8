"""The public functions' signatures and checks, written once for the kernels and the reference."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from switch_kernels import checks
from switch_kernels.ops.experts.op import LinearInputs, Weights, check_linear, check_weights
from switch_kernels.ops.route.op import (
    GivenChoices,
    LogitsInputs,
    RouteInputs,
    check_choices,
    check_logits,
    check_router,
    check_selection,
)
from switch_kernels.options import (
    Activation,
    Layout,
    Options,
    Priority,
    Score,
    compute_dtype,
    count_rows,
    queues,
    validated,
)
from switch_kernels.routing import Routing, check_routed, check_routing, routing_of


class Interface(ABC):
    """Each public method checks its arguments, and leaves the work to a private one."""

    def route(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        capacity_factor: float | None = 1.25,
        capacity: int | None = None,
        mask: Tensor | None = None,
        group_size: int | None = None,
        priority: Priority = "position",
        layout: Layout = "padded",
        top_k: int = 1,
        score: Score = "softmax",
        normalize: bool = False,
        choice_bias: Tensor | None = None,
        jitter: float = 0.0,
    ) -> Routing:
        """Chooses experts and slots for each token, from the logits `x @ weight.T + bias`.

        Args:
            x: `[..., d]` tokens.
            weight: `[N, d]`, with any strides.
            bias: `[N]`.
            capacity_factor: Sets the slots per expert, as in `expert_capacity`. `None` drops
                nothing and needs the packed layout.
            capacity: The slots per expert and group. Wins over the factor.
            mask: Bool or integer, in x's leading shape. True marks a real token.
            group_size: The capacity applies to each run of this many tokens.
            priority: Who gets a slot first: earlier tokens, or the choices with the largest score.
                With `"gate"` later tokens affect earlier ones, so it is not for causal models.
            layout: The buffer is `[N, groups * capacity, d]` if padded, or `[k T, d]` if packed.
            top_k: The experts that each token chooses; at most 32.
            score: The softmax of a token's logits, or the sigmoid of each.
            normalize: Whether a token's gates are divided by their sum.
            choice_bias: `[N]`, added to the scores for the choice but not for the gates.
            jitter: The router's input is multiplied by U(1 - jitter, 1 + jitter).
        """
        options = Options(
            capacity_factor, capacity, group_size, priority, layout, top_k, score, normalize, jitter
        )
        return self.routed(RouteInputs(x, weight, bias, mask, choice_bias), options, False)[1]

    def route_and_dispatch(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        capacity_factor: float | None = 1.25,
        capacity: int | None = None,
        mask: Tensor | None = None,
        group_size: int | None = None,
        priority: Priority = "position",
        layout: Layout = "padded",
        top_k: int = 1,
        score: Score = "softmax",
        normalize: bool = False,
        choice_bias: Tensor | None = None,
        jitter: float = 0.0,
    ) -> tuple[Tensor, Routing]:
        """`route` and `dispatch`, as `(buffer, routing)`. Backward writes x's gradient once."""
        options = Options(
            capacity_factor, capacity, group_size, priority, layout, top_k, score, normalize, jitter
        )
        return self.routed(RouteInputs(x, weight, bias, mask, choice_bias), options, True)

    def routed(self, inputs: RouteInputs, options: Options, dispatch: bool) -> tuple[Any, Routing]:
        """`route_and_dispatch` on records. Without `dispatch`, the buffer is None."""
        x, experts = inputs.x, check_router(inputs)
        check_selection(inputs, experts)
        options = validated(options, experts)
        sizes = queues(options, count_rows(x), experts)
        found = self._route(inputs, options, dispatch)
        routing = routing_of(found, x.shape[:-1], sizes, options.layout)
        if not dispatch:
            return None, routing
        return found.buffer if hasattr(found, "buffer") else self._dispatch(x, routing), routing

    def route_logits(
        self,
        logits: Tensor,
        *,
        capacity_factor: float | None = 1.25,
        capacity: int | None = None,
        mask: Tensor | None = None,
        group_size: int | None = None,
        priority: Priority = "position",
        layout: Layout = "padded",
        top_k: int = 1,
        score: Score = "softmax",
        normalize: bool = False,
        choice_bias: Tensor | None = None,
    ) -> Routing:
        """`route`, from `[..., N]` logits that the caller computed."""
        options = Options(
            capacity_factor, capacity, group_size, priority, layout, top_k, score, normalize
        )
        return self.routed_logits(LogitsInputs(logits, mask, choice_bias), options)

    def routed_logits(self, inputs: LogitsInputs, options: Options) -> Routing:
        """`route_logits` on records."""
        experts = check_logits(inputs.x)
        check_selection(inputs, experts)
        options = validated(options, experts)
        sizes = queues(options, count_rows(inputs.x), experts)
        found = self._route_logits(inputs, options)
        return routing_of(found, inputs.x.shape[:-1], sizes, options.layout)

    def route_choices(
        self,
        expert: Tensor,
        gate: Tensor,
        num_experts: int,
        *,
        capacity_factor: float | None = 1.25,
        capacity: int | None = None,
        mask: Tensor | None = None,
        group_size: int | None = None,
        priority: Priority = "position",
        layout: Layout = "padded",
    ) -> Routing:
        """A `Routing` from the `[..., k]` experts and gates that another router chose.

        An index outside `[0, num_experts)` is no choice. A token may name an expert twice.
        """
        inputs = GivenChoices(gate, expert, mask)
        top_k = check_choices(inputs)
        experts = checks.count("num_experts", num_experts, most=checks.MAX_EXPERTS)
        options = Options(capacity_factor, capacity, group_size, priority, layout, top_k)
        options = validated(options, top_k)
        sizes = queues(options, count_rows(gate), experts)
        found = self._route_choices(inputs, experts, options)
        return routing_of(found, gate.shape[:-1], sizes, layout)

    def dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        """Copies each token to its slots in a new buffer, whose unused rows are zero.

        Under autocast the buffer has the autocast dtype.
        """
        check_routed(x, routing)
        return self._dispatch(x, routing)

    def combine(
        self, expert_out: Tensor, routing: Routing, residual: Tensor | None = None
    ) -> Tensor:
        """Each token's rows of `expert_out` times their gates, plus `residual`.

        A token without a slot gets exactly zero, or exactly its residual. Unused rows are not read.
        """
        checks.rows("expert_out", expert_out, checks.FLOATS)
        shape, device = expert_out.shape, expert_out.device
        check_routing(routing, device)
        if shape[:-1] != routing.token.shape and shape[:-1] != (routing.token.numel(),):
            raise ValueError(
                f"expert_out must have the buffer's leading shape {list(routing.token.shape)}, "
                f"or that flattened, got {list(shape)}"
            )
        checks.optional("residual", residual, checks.FLOATS, (*routing.shape, shape[-1]), device)
        return self._combine(expert_out, routing, residual)

    def grouped_linear(
        self, rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Applies each expert's `[out, in]` matrix and `[out]` bias to its run of `[R, in]` rows.

        `offsets` says where each expert's rows end, as `Routing.offsets` does. Rows after the last
        offset are not read, and are zero in the result and in the rows' gradient. Follows autocast.
        """
        check_linear(LinearInputs(rows, weight, offsets, bias))
        rows = rows.to(common_dtype(rows, weight))
        return self._linear(LinearInputs(rows, weight, offsets, bias))

    def expert_ffn(
        self,
        x: Tensor,
        routing: Routing,
        w_in: Tensor,
        w_out: Tensor,
        *,
        b_in: Tensor | None = None,
        b_out: Tensor | None = None,
        activation: Activation = "relu",
        residual: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """`dispatch`, each expert's feed-forward network and `combine`, for a packed routing.

        `w_in` is `[N, f, d]` and `w_out` is `[N, out, f]`, with any strides. With swiglu, `w_in`
        has `2 * f` rows, and the first half goes through SiLU. `dropout` acts on the hidden units.
        Follows autocast.
        """
        check_routed(x, routing)
        checks.choice("routing.layout", routing.layout, ("packed",))
        weights, experts = Weights(w_in, w_out, b_in, b_out), routing.offsets.shape[0]
        width = check_weights(weights, x, experts, activation, checks.FLOATS)
        common_dtype(x, w_in, w_out)
        checks.optional("residual", residual, checks.FLOATS, (*routing.shape, width), x.device)
        dropout = checks.constant("dropout", dropout, zero=True, below=1)
        return self._ffn(x, routing, weights, residual, activation, dropout)

    @abstractmethod
    def _route(self, inputs: RouteInputs, options: Options, dispatch: bool) -> Any:
        """The fields of `Routed`, and perhaps the `buffer` if that is asked for."""

    @abstractmethod
    def _route_logits(self, inputs: LogitsInputs, options: Options) -> Any: ...

    @abstractmethod
    def _route_choices(self, inputs: GivenChoices, experts: int, options: Options) -> Any: ...

    @abstractmethod
    def _dispatch(self, x: Tensor, routing: Routing) -> Tensor: ...

    @abstractmethod
    def _combine(self, expert_out: Tensor, routing: Routing, residual: Tensor | None) -> Tensor: ...

    @abstractmethod
    def _linear(self, inputs: LinearInputs) -> Tensor: ...

    @abstractmethod
    def _ffn(
        self,
        x: Tensor,
        routing: Routing,
        weights: Weights,
        residual: Tensor | None,
        activation: str,
        dropout: float,
    ) -> Tensor: ...


def common_dtype(x: Tensor, *weights: Tensor) -> Any:
    """The dtype in which the experts' matmuls run."""
    dtype = compute_dtype(x)
    for weight in weights:
        if weight.dtype is not dtype and compute_dtype(weight) is not dtype:
            raise TypeError(
                f"the experts' weight has dtype {weight.dtype} and their input {x.dtype}; "
                "outside autocast the two must match"
            )
    return dtype

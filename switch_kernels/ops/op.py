"""What every op shares: registration with torch, the cache of plans, and the link to autograd."""

import functools
import pkgutil
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import register_flop_formula

from switch_kernels.ops import records
from switch_kernels.runtime import backend, private
from switch_kernels.runtime.buffers import Blank

_MAX_PLANS = 8192
_PLAIN = {Tensor, nn.Parameter, type(None)}
_library = torch.library.Library("switch_kernels", "DEF")
_resolve = functools.cache(pkgutil.resolve_name)

plans: dict[Any, Any] = {}


class Op:
    """An op of `torch.ops.switch_kernels`, from named tuples of tensors and options to tensors.

    `planner` names the function that plans its launches. It is imported on first use, since the
    reference needs no Triton.

    `backward` is the op that differentiates this one, and names link the two. Each of its inputs
    is either a tensor of this op, which is then saved, or the `grad_<name>` of an output. Its
    options are this op's, followed by `needs`: the names of the inputs that need a gradient. Its
    outputs are those inputs' `grad_<name>`. An input that is `added` to an output gets that
    output's gradient.
    """

    name: ClassVar[str]
    Inputs: ClassVar[Any]
    Options: ClassVar[Any]
    Outputs: ClassVar[Any]
    planner: ClassVar[str]
    backward: ClassVar["Op | None"] = None
    added: ClassVar[dict[str, str]] = {}
    internal: ClassVar[tuple[str, ...]] = ()  # outputs that only the backward op reads
    reference: ClassVar[Callable[[Any, Any], None] | None] = None  # fills the outputs
    flops: ClassVar[Callable[[Any, Any], int] | None] = None

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        """Checks the arguments, and gives each output that they call for."""
        raise NotImplementedError

    def __init__(self) -> None:
        schema = records.schema(self.name, (self.Inputs, self.Options), self.Outputs)
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.switch_kernels, self.name)
        self._overload = packet.default
        _library.impl(self.name, self._flat(self._run), "CompositeExplicitAutograd")
        torch.library.register_fake(self._overload, self._flat(self._blanks), lib=_library)
        if (flops := type(self).flops) is not None:
            formula = register_flop_formula(packet, get_raw=True)
            formula(lambda *args, out_val: flops(*self._records(args)))
        self._apply = None if self.backward is None else _Link(self, self.backward).apply

    def __call__(self, inputs: Any, options: Any) -> Any:
        """The outputs. Goes through the dispatcher, which takes host time, only if that matters.

        An output that `describe` leaves out is None, or from a dispatched forward op empty.
        """
        if torch.compiler.is_compiling() or private.is_traced() or not _plain(inputs):
            found = self._overload(*inputs, *options)
            found = self.Outputs(found) if isinstance(found, Tensor) else self.Outputs(*found)
            if self.backward is None:  # autograd would take an empty tensor for a gradient
                present = self.describe(self.Inputs(*inputs), options)
                found = found._replace(**{n: None for n in found._fields if n not in present})
            return found
        if self._apply and (torch.is_grad_enabled() or private.in_forward_mode()):
            return self.Outputs._make(self._apply(options, *inputs))
        return self.Outputs._make(self._run(inputs, options))

    def _run(self, inputs: Any, options: Any) -> Sequence[Tensor | None]:
        layouts = [
            t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
            for t in inputs
        ]
        key = (self, options, *layouts)
        if (plan := plans.get(key)) is not None:
            return plan.run(inputs)
        inputs, reference = self.Inputs._make(inputs), type(self).reference
        device = inputs[0].device
        blanks = self.describe(inputs, options)
        if not uses_kernels(*inputs):
            if reference is None:
                raise ValueError(f"the op {self.name} takes CUDA tensors, got one on {device}")
            out = self.Outputs._make(self._blanks(inputs, options))
            reference(inputs, out)
            return out
        backend.extension()  # whose absence explains that of Triton, too
        if not backend.is_current(device):  # planning loads kernels onto the current GPU
            with torch.cuda.device(device):
                return self._run(inputs, options)
        plan = _resolve("switch_kernels.runtime.plan:Plan")(inputs)
        made = _resolve(self.planner)(plan, self.Inputs._make(plan.inputs), options, blanks)
        plan.finish([made[name] if name in blanks else None for name in self.Outputs._fields])
        if len(plans) >= _MAX_PLANS:
            plans.clear()
        # Kept from a layout's second call on. Plans that are never used again, as when T changes on
        # every step, would cost more in garbage collection than they did to make.
        if (mark := hash(key)) in plans:
            plans[key] = plan
        else:
            plans[mark] = None
        return plan.run(inputs)

    def _blanks(self, inputs: Any, options: Any) -> list[Tensor | None]:
        blanks = map(self.describe(inputs, options).get, self.Outputs._fields)
        new = inputs[0].new_empty_strided
        return [None if b is None else new(b.shape, b.strides, dtype=b.dtype) for b in blanks]

    def _records(self, args: Sequence[Any]) -> tuple[Any, Any]:
        count = len(self.Inputs._fields)
        options = [tuple(v) if isinstance(v, list) else v for v in args[count:]]
        return self.Inputs(*args[:count]), self.Options(*options)

    def _flat(self, function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            found = function(*self._records(args))
            outputs = tuple(args[0].new_empty(0) if t is None else t for t in found)
            return outputs[0] if len(outputs) == 1 else outputs

        return call


def uses_kernels(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these tensors run the kernels. Only the reference computes in float64."""
    for tensor in (first, *others):
        if tensor is not None and tensor.dtype is torch.float64:
            return False
    return backend.runs_kernels(first.device)


def _plain(tensors: Sequence[Tensor | None]) -> bool:
    return _PLAIN.issuperset(map(type, tensors)) and not tensors[0].is_meta  # type: ignore[union-attr]


class _Link:
    """Joins an op to its backward op, both as a Function and for the dispatcher."""

    def __init__(self, op: Op, backward: Op) -> None:
        self.op, self.backward = op, backward
        inputs, outputs = op.Inputs._fields, op.Outputs._fields
        own, incoming = (*inputs, *outputs), [f"grad_{name}" for name in outputs]
        saved = [name for name in backward.Inputs._fields if name not in incoming]
        self._saved = [own.index(name) for name in saved]
        self._arguments = itemgetter(*map([*saved, *incoming].index, backward.Inputs._fields))
        self._internal = [outputs.index(name) for name in op.internal]
        # Where each input's gradient is among the backward op's outputs and the incoming ones.
        found = [*backward.Outputs._fields, *outputs]
        sources = [op.added.get(name, f"grad_{name}") for name in inputs]
        self._sources = [found.index(name) if name in found else None for name in sources]

        def forward(ctx: Any, options: Any, *tensors: Tensor | None) -> Any:
            results = tuple(op._run(tensors, options))
            self._save(ctx, tensors, options, results)
            return results

        def differentiate(ctx: Any, *grads: Tensor | None) -> Any:
            return None, *self._differentiate(ctx, grads, ctx.needs_input_grad[1:])

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(type(op).__name__, (torch.autograd.Function,), methods)
        self.apply = function.apply
        torch.library.register_autograd(
            op._overload, self._dispatched, setup_context=self._set_up, lib=_library
        )

    def _save(self, ctx: Any, inputs: Any, options: Any, outputs: Any) -> None:
        tensors = (*inputs, *outputs)
        ctx.save_for_backward(*[tensors[at] for at in self._saved])
        ctx.set_materialize_grads(False)
        ctx.options, ctx.first_shape = options, inputs[0].shape
        if self._internal:
            ctx.mark_non_differentiable(
                *[t for i in self._internal if (t := outputs[i]) is not None]
            )

    def _set_up(self, ctx: Any, inputs: Any, output: Any) -> None:
        tensors, options = self.op._records(inputs)
        outputs = (output,) if isinstance(output, Tensor) else output
        present = self.op.describe(tensors, options)
        named = dict(zip(self.op.Outputs._fields, outputs, strict=True))
        self._save(ctx, tensors, options, [t if n in present else None for n, t in named.items()])
        inert = [t for n, t in named.items() if n not in present or n in self.op.internal]
        ctx.mark_non_differentiable(*inert)

    def _dispatched(self, ctx: Any, *grads: Tensor | None) -> Any:
        count = len(self._sources)
        found = self._differentiate(ctx, grads, ctx.needs_input_grad[:count])
        return *found, *[None for _ in ctx.options]

    def _differentiate(self, ctx: Any, grads: Any, needed: tuple[bool, ...]) -> list[Tensor | None]:
        # `once_differentiable` stays silent when the incoming gradient is a constant, and the
        # second derivative would then come out as zero.
        if torch.is_grad_enabled():
            raise RuntimeError(
                "switch_kernels has no second derivative, so its backward pass cannot run with "
                "create_graph=True. The functions in switch_kernels.reference can."
            )
        for grad in grads:
            if grad is not None:
                break
        else:
            return [None for _ in needed]
        options = self.backward.Options(*ctx.options, _needs(self.op.Inputs._fields, needed))
        found = (*self.backward(self._arguments((*ctx.saved_tensors, *grads)), options), *grads)
        results = [
            found[at] if need and at is not None else None
            for at, need in zip(self._sources, needed, strict=True)
        ]
        # A backward op that has not saved the first input knows it only as rows.
        if (first := results[0]) is not None and first.shape != ctx.first_shape:
            results[0] = first.view(ctx.first_shape)
        return results


@functools.cache
def _needs(names: tuple[str, ...], needed: tuple[bool, ...]) -> str:
    return " ".join(name for name, need in zip(names, needed, strict=True) if need)


def wanted(inputs: Any, needs: str, *names: str) -> dict[str, Blank]:
    """The gradients of those of the named inputs that need one.

    That of a stack of transposed weights is laid out as they are, so that no copy follows.
    """
    tensors = {name: getattr(inputs, name) for name in names if name in needs.split()}
    return {
        f"grad_{name}": Blank(t.shape, t.dtype, name != "x" and t.ndim == 3 and _is_transposed(t))
        for name, t in tensors.items()
        if t is not None
    }


def _is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)

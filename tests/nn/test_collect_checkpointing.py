"""`collect` with activation checkpointing and `torch.compile`."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import _composable
from torch.utils import checkpoint as ckpt

import switch_kernels as sk
from switch_kernels.nn.scope import current
from tests.nn.stacks import assert_trains_like_explicit, collected_loss, make_batch, make_stack

checkpoint = functools.partial(ckpt.checkpoint, use_reentrant=False)
compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
WEIGHTS = pytest.mark.parametrize("weight", [0.5, 0.0])  # without a loss, only the mask can be lost


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def by_block(stack, call=checkpoint):
    return lambda h: functools.reduce(lambda h, block: call(block, h), stack, h)


def offloaded(block, h):
    with torch.autograd.graph.save_on_cpu():
        h = block(h)
    return h.relu() - h.neg().relu()  # h again, from ops that need the recomputation


def composable(stack):
    for block in stack:
        _composable.checkpoint(block)
    return stack


def selective(block, h):
    contexts = ckpt.create_selective_checkpoint_contexts
    return checkpoint(block, h, context_fn=lambda: contexts([torch.ops.aten.addmm.default]))


STYLES = {
    "whole": lambda stack: functools.partial(checkpoint, stack),
    "nested": lambda stack: functools.partial(checkpoint, by_block(stack)),
    "other hooks inside": lambda stack: functools.partial(checkpoint, by_block(stack, offloaded)),
    "selective": lambda stack: by_block(stack, selective),
    "composable": composable,
}


@WEIGHTS
def test_two_passes_are_each_recomputed_with_their_own_mask(device, weight):
    stack = make_stack(device=device, aux_loss_weight=weight)
    batches = make_batch(device), make_batch(device, (2, 7))
    loss = sum(collected_loss(by_block(stack), *batch) for batch in batches)
    assert_trains_like_explicit(stack, loss, *batches)


@pytest.mark.parametrize("style", STYLES)
def test_every_style_of_checkpoint(style):
    stack, batches = make_stack(aux_loss_weight=0), (make_batch(), make_batch(lengths=(2, 7)))
    model = STYLES[style](stack)
    loss = sum(collected_loss(model, *batch) for batch in batches)
    assert_trains_like_explicit(stack, loss, *batches)


def test_backward_inside_the_block_of_another_pass_adds_nothing_to_it(device):
    stack, (h, mask) = make_stack(device=device, aux_loss_weight=0), make_batch(device)
    loss = collected_loss(by_block(stack), h, mask) + by_block(stack)(h).square().mean()
    with sk.collect(mask=~mask) as other:
        assert_trains_like_explicit(stack, loss, (h, mask), (h, None))
        assert other.routings == []
        stack(h)
    assert [routing.counts.sum().item() for routing in other.routings] == [5, 5]


def test_a_mask_that_is_refilled_before_backward_and_a_second_backward():
    stack, (h, mask) = make_stack(), make_batch()
    buffer = mask.clone()
    loss = collected_loss(by_block(stack), h, buffer)
    buffer.fill_(True)
    loss.backward(retain_graph=True)
    assert_trains_like_explicit(stack, loss, (h, mask))


def test_a_frozen_layer_is_recomputed_with_its_mask():
    mlp, head, (h, mask) = make_stack()[0].mlp, torch.nn.Linear(16, 1), make_batch()
    model, h = torch.nn.Sequential(mlp.requires_grad_(False), head), h.detach()
    with sk.collect(mask=mask):
        output = checkpoint(model, h)
    output.sum().backward()
    torch.testing.assert_close(head.weight.grad[0], mlp(h, mask).sum((0, 1)))


def test_threads_are_each_recomputed_with_their_own_mask():
    barrier = threading.Barrier(2, timeout=60)

    def train(stack, batch):
        loss = collected_loss(by_block(stack), *batch)
        barrier.wait()
        assert_trains_like_explicit(stack, loss, batch)

    with ThreadPoolExecutor(2) as pool:
        batches = make_batch(), make_batch(lengths=(2, 7))
        list(pool.map(train, (make_stack(), make_stack()), batches))


def test_nothing_outlives_the_backward_pass():
    stack, (h, mask) = make_stack(), make_batch()
    with sk.collect(mask=mask) as routed:
        kept = weakref.ref(current.scope.mask)
        loss = by_block(stack)(h).sum() + routed.loss
    del routed
    assert kept() is not None
    loss.backward()
    gc.collect()
    assert kept() is None


@WEIGHTS
def test_a_reentrant_checkpoint_is_refused(weight):
    stack = make_stack(aux_loss_weight=weight)
    model = functools.partial(ckpt.checkpoint, stack, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        collected_loss(model, *make_batch())


def test_a_reentrant_checkpoint_without_collect_raises_in_backward():
    output = ckpt.checkpoint(make_stack(), make_batch()[0], use_reentrant=True)
    with pytest.raises(RuntimeError, match="outside collect"):
        output.sum().backward()


@pytest.mark.parametrize("reentrant", [True, False])
def test_collect_inside_a_checkpoint_gives_the_full_gradient(reentrant):
    stack, (h, mask) = make_stack(), make_batch()

    def both(h):
        return collected_loss(stack, h, mask) + collected_loss(by_block(stack), h, ~mask)

    with sk.collect() as outer:
        loss = ckpt.checkpoint(both, h, use_reentrant=reentrant)
        assert_trains_like_explicit(stack, loss, (h, mask), (h, ~mask))
    assert (outer.loss, len(outer.routings)) == (0, 4)


@pytest.mark.parametrize("collect_inside", [True, False])
def test_a_whole_model_compiles_once_without_a_break(device, collect_inside):
    stack, counter = make_stack(1, device), CompileCounterWithBackend("aot_eager")
    if collect_inside:
        step = compiled(functools.partial(collected_loss, stack), backend=counter)
    else:
        step = functools.partial(collected_loss, compiled(stack, backend=counter))
    for batch in make_batch(device), make_batch(device, (2, 7)):
        assert_trains_like_explicit(stack, step(*batch), batch)
    assert counter.frame_count == 1


@WEIGHTS
def test_compiled_blocks_inside_checkpoints_share_their_code(weight):
    stack, counter = make_stack(5, aux_loss_weight=weight), CompileCounterWithBackend("aot_eager")
    model = by_block([compiled(block, backend=counter) for block in stack])
    batches = make_batch(), make_batch(lengths=(2, 7))
    loss = sum(collected_loss(model, *batch) for batch in batches)
    assert_trains_like_explicit(stack, loss, *batches)
    assert counter.frame_count == 1


@pytest.mark.parametrize("fullgraph", [True, False])
def test_checkpoints_inside_a_compiled_model(fullgraph):
    stack, batches = make_stack(1), (make_batch(), make_batch(lengths=(2, 7)))
    model = compiled(lambda h: ckpt.checkpoint(stack, h, use_reentrant=False), fullgraph=fullgraph)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=fullgraph):
        loss = sum(collected_loss(model, *batch) for batch in batches)
    assert_trains_like_explicit(stack, loss, *batches)


def test_a_graph_break_inside_collect_inside_a_checkpoint():
    stack, (h, mask) = make_stack(1), make_batch()

    def broken(h):
        torch._dynamo.graph_break()
        return stack(h)

    step = compiled(lambda h, mask: collected_loss(broken, h, mask), fullgraph=False)
    loss = checkpoint(lambda h: step(h, mask) + step(h, ~mask), h)
    assert_trains_like_explicit(stack, loss, (h, mask), (h, ~mask))


def test_compiled_code_that_would_lose_the_loss_raises():
    model, batch = compiled(make_stack(1), fullgraph=False), make_batch()
    collected_loss(model, *batch)
    with pytest.raises(RuntimeError, match="outside collect"):
        model(batch[0])

"""A sharded layer computes what one process does."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.distributed.comparison import (
    assert_same_step,
    make_mesh,
    sharded_copy,
    sharded_layer,
    target,
)
from tests.support.layers import make_layer
from tests.support.processes import TORCHRUN, run
from tests.support.steps import name_of

pytestmark = pytest.mark.xdist_group("ranks")

LOSSES = {"router_bias": True, "z_loss_weight": 0.1, "aux_loss_weight": 1.0}
MODES = [{"capacity_factor": 1.0}, {"capacity": 2, "priority": "gate"}, {"capacity_factor": None}]
TOP_K = [
    {"top_k": 2, "expert_bias": True, "activation": "swiglu"},
    {"top_k": 3, "score": "sigmoid", "normalize": True, "balance_bias": True},
]


def matches(tokens, options, training=True, collapse=False, emulated=False, sizes=None):
    whole = make_layer("cpu", **LOSSES, **options).train(training)
    if collapse:
        whole.router.bias.data[0] = 8
    sharded = sharded_copy(whole, make_mesh(**sizes or {}))
    assert_same_step(sharded, whole, tokens, around=functools.partial(target, emulated))


@pytest.mark.parametrize("mode", MODES, ids=name_of)
@pytest.mark.parametrize("tokens", [(12, 12), (8, 5), (0, 9), (0, 0), (9, 0, 16, 1)], ids=str)
def test_any_batch_sizes(ranks, tokens, mode):
    ranks[len(tokens)].run(matches, tokens, mode)


@pytest.mark.parametrize("mode", MODES, ids=name_of)
@pytest.mark.parametrize("options", TOP_K, ids=name_of)
@pytest.mark.parametrize("tokens", [(8, 5), (9, 0, 16, 1)], ids=str)
def test_top_k_and_expert_biases(ranks, tokens, options, mode):
    ranks[len(tokens)].run(matches, tokens, {**options, **mode})


@pytest.mark.parametrize("mode", MODES, ids=name_of)
def test_a_data_dimension_with_idle_ranks(ranks, mode):
    ranks[4].run(matches, (0, 0, 3, 16), mode, True, True, False, {"dp": 2, "ep": 2})


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_every_token_to_rank_0(ranks, training, emulated):
    ranks[2].run(matches, (40, 0), {}, training, True, emulated)


@pytest.mark.parametrize("mode", MODES[1:], ids=name_of)
def test_top_k_on_the_kernels(ranks, mode):
    ranks[2].run(matches, (20, 7), {**TOP_K[0], **mode}, True, False, True)


def rebalances(sizes):
    whole = make_layer("cpu", top_k=2, balance_bias=True)
    sharded = sharded_copy(whole, make_mesh(**sizes))
    for _ in range(3):
        own, joined = assert_same_step(sharded, whole)
        sharded.rebalance(own.counts, rate=0.05)
        whole.rebalance(joined.counts, rate=0.05)
        assert torch.equal(sharded.router.choice_bias, whole.router.choice_bias)
    assert whole.router.choice_bias.any()


@pytest.mark.parametrize("sizes", [{"ep": 4}, {"dp": 2, "ep": 2}], ids=str)
def test_rebalance_sums_the_ranks_counts(ranks, sizes):
    ranks[4].run(rebalances, sizes)


def infers(dtype):
    whole, x = make_layer("cpu", dtype, top_k=2).eval(), torch.randn(9, 16, dtype=dtype)
    sharded = sharded_copy(whole, make_mesh(dp=2, ep=2))
    for frozen in (False, True):
        sharded.requires_grad_(not frozen)
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with mode():
                torch.testing.assert_close(sharded(x)[:2], whole(x)[:2])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_inference(ranks, dtype):
    ranks[4].run(infers, dtype)


class Ops(TorchDispatchMode):
    """Records each op's name, and the shapes of the new tensors that it returns."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__.split(".")[0]
        if not func.is_view and name not in ("wait_tensor", "_wrap_tensor_autograd"):
            tensors = result if isinstance(result, (tuple, list)) else [result]
            self.calls.append((name, [getattr(tensor, "shape", None) for tensor in tensors]))
        return result


def rows_are_not_copied():
    layer, x = sharded_layer(capacity=5, top_k=2, expert_bias=True), torch.randn(8, 16)
    with target(True), Ops() as seen:
        layer(x)
    writers = [name for name, shapes in seen.calls if (20, 16) in shapes or (4, 5, 16) in shapes]
    assert writers == ["route", "all_to_all_single", "expert_ffn", "all_to_all_single"], writers


def test_received_rows_go_straight_into_the_fused_experts(ranks):
    ranks[2].run(rows_are_not_copied)


def exchanges(options, expected):
    layer, x = sharded_layer(**options), torch.randn(8, 16)
    with Ops() as seen:
        layer(x)
    names = [name for name, _ in seen.calls]
    assert (names.count("all_to_all_single"), names.count("all_reduce")) == (expected, 1)


@pytest.mark.parametrize(("mode", "expected"), list(zip(MODES, (4, 3, 3), strict=True)), ids=str)
def test_the_agreement_costs_no_exchange(ranks, mode, expected):
    """Counts go out, rows go out and come back, and with a factor the token count goes first."""
    ranks[2].run(exchanges, mode, expected)


def compiles(backend, sizes, saving, emulated):
    torch.compiler.reset()
    mesh, graphs = make_mesh(**sizes), []

    def block(layer, x, mask):
        return checkpoint(layer, x, mask, use_reentrant=False) if saving else layer(x, mask)

    def counted(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(block, backend=counted, fullgraph=True)
    for _ in range(2):
        whole = make_layer("cpu", capacity=5, **LOSSES, **TOP_K[0])
        sharded = sharded_copy(whole, mesh)
        step = functools.partial(compiled, sharded)
        assert_same_step(sharded, whole, run=step, around=functools.partial(target, emulated))
    assert len(graphs) == 1, "layers of one shape share their code"


@pytest.mark.parametrize(
    ("sizes", "saving", "emulated"),
    [({"ep": 2}, False, True), ({"dp": 2, "ep": 1}, True, False)],
    ids=str,
)
def test_a_fixed_capacity_compiles_to_one_graph(ranks, sizes, saving, emulated):
    ranks[2].run(compiles, "aot_eager", sizes, saving, emulated)


@pytest.mark.slow
def test_a_fixed_capacity_under_inductor(ranks):
    ranks[2].run(compiles, "inductor", {"ep": 2}, False, False)


def compiles_for_any_batch_size():
    torch.compiler.reset()
    whole = make_layer("cpu", capacity=5)
    sharded = sharded_copy(whole)
    compiled = torch.compile(sharded, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_step(sharded, whole, (9, 11), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(sharded, whole, (13, 7), compiled)


@pytest.mark.slow
def test_a_fixed_capacity_with_dynamic_shapes(ranks):
    ranks[2].run(compiles_for_any_batch_size)


def breaks_the_graph(mode, backend):
    torch.compiler.reset()
    whole = make_layer("cpu", **mode)
    sharded = sharded_copy(whole)
    with pytest.raises(Exception, match="set a fixed capacity"):
        torch.compile(sharded, backend="eager", fullgraph=True)(torch.randn(4, 16))
    tokens = [8 + rank for rank in range(dist.get_world_size())]
    assert_same_step(sharded, whole, tokens, run=torch.compile(sharded, backend=backend))


def test_a_capacity_factor_compiles_with_graph_breaks(ranks):
    ranks[2].run(breaks_the_graph, MODES[0], "eager")


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[::2], ids=name_of)
def test_graph_breaks_under_inductor(ranks, mode):
    ranks[2].run(breaks_the_graph, mode, "inductor")


@pytest.mark.slow
def test_the_gpu_check_on_gloo():
    assert run(*TORCHRUN, "-m", "tests.distributed.on_gpus", timeout=300).count("passed: ") == 4

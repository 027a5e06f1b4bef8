"""Ranks that disagree all get an error, and agreeing costs no wait for the device."""

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import switch_kernels as sk
from tests.distributed.comparison import make_mesh, sharded_layer
from tests.support.emulator import emulated_gpu
from tests.support.layers import make_layer
from tests.support.steps import name_of

pytestmark = pytest.mark.xdist_group("ranks")

MODES = [{"capacity": 3}, {"capacity_factor": 1.0}, {"capacity_factor": None}]
CHANGES = {
    "training": lambda layer: layer.eval(),
    "capacity": lambda layer: setattr(layer, "capacity", 7),
    "top_k": lambda layer: setattr(layer, "top_k", 2),
    "weight_dtype": lambda layer: layer.bfloat16(),
    "trainable_parameters": lambda layer: layer.experts.w_in.requires_grad_(False),
}


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def assert_same_error_everywhere(call, message):
    with pytest.raises(
        RuntimeError, match=f"ranks of a sharded layer disagree on .*{message}"
    ) as e:
        call()
    errors = [None] * dist.get_world_size()
    dist.all_gather_object(errors, str(e.value))
    assert len(set(errors)) == 1


def one_rank_differs(sizes, mode):
    for name, change in CHANGES.items():
        layer = sk.distributed.shard_experts(make_layer("cpu", **mode), make_mesh(**sizes))
        if is_last():
            change(layer)
        assert_same_error_everywhere(lambda layer=layer: layer(torch.randn(8, 16)), rf"{name} \(")


@pytest.mark.parametrize("mode", MODES, ids=name_of)
@pytest.mark.parametrize("sizes", [{"ep": 4}, {"dp": 2, "ep": 2}], ids=str)
def test_a_layer_that_differs_on_one_rank(ranks, sizes, mode):
    ranks[4].run(one_rank_differs, sizes, mode)


def calls_differ(mode):
    layer, x = sharded_layer(**mode), torch.randn(8, 16)
    dtype = torch.float16 if is_last() else torch.bfloat16
    message = r"dtype \(torch.bfloat16 on rank 0, torch.float16 on rank 1\)"
    assert_same_error_everywhere(lambda: layer(x.to(dtype)), message)
    with torch.autocast("cpu", dtype):
        assert_same_error_everywhere(lambda: layer(x), message)
    with torch.set_grad_enabled(is_last()):
        assert_same_error_everywhere(lambda: layer(x), r"requires_grad \(False on rank 0, True")
    assert layer(x).output.isfinite().all(), "the ranks are still in step"
    layer.capacity, layer.capacity_factor = None, 1.5 if is_last() else 1.25
    assert_same_error_everywhere(lambda: layer(x), r"capacity_factor \(1.25 on rank 0, 1.5 on")


@pytest.mark.parametrize("mode", MODES, ids=name_of)
def test_a_call_that_differs_on_one_rank(ranks, mode):
    ranks[2].run(calls_differ, mode)


def differs_later(name, backend):
    torch.compiler.reset()
    layer, x = sharded_layer(capacity=3), torch.randn(8, 16)
    run = torch.compile(layer, backend=backend) if backend else layer
    run(x)
    if is_last():
        CHANGES[name](layer)
    with pytest.raises(RuntimeError, match=f"ranks of a sharded layer disagree on .*{name}"):
        run(x)
    dist.barrier()  # gloo aborts here if rows of unequal sizes were already on their way


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("training", None),
        ("capacity", None),
        ("capacity", "aot_eager"),
        pytest.param("capacity", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_changes_after_the_first_step(ranks, name, backend):
    ranks[2].run(differs_later, name, backend)


def layers_differ():
    for options, message in (
        ({"experts": 8}, r"num_experts \(4 on rank 0, 8 on rank 1\)"),
        ({"router_bias": True}, "names, shapes and dtypes"),
    ):
        options = options if is_last() else {}
        assert_same_error_everywhere(lambda options=options: sharded_layer(**options), message)


def test_layers_that_were_built_differently(ranks):
    ranks[2].run(layers_differ)


class HostReads(TorchFunctionMode):
    """Counts reads of tensors, and copies of Python values into them. Both would wait for a GPU."""

    READS = ("item", "tolist", "__int__", "__bool__", "__index__", "__float__", "nonzero")

    def __init__(self):
        super().__init__()
        self.reads = self.copies = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.copies += func is torch.tensor
        self.reads += func.__name__ in (*self.READS, "cpu")
        return result


def reads_as_documented(mode, expected):
    layer, x = sharded_layer(top_k=2, **mode), torch.randn(8, 16)
    with emulated_gpu():
        for reads in (1, expected):
            with HostReads() as seen:
                layer(x)
            assert seen.reads == reads
    assert seen.copies <= expected


@pytest.mark.parametrize(("mode", "expected"), list(zip(MODES, (0, 1, 1), strict=True)), ids=str)
def test_host_reads(ranks, mode, expected):
    ranks[2].run(reads_as_documented, mode, expected)

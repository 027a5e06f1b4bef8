"""Checks the sharded layer on NCCL against the reference on one process. Without a GPU, on gloo.

torchrun --nproc-per-node <GPUs> -m tests.distributed.on_gpus
"""

import contextlib
import datetime
import os
import time

import torch
import torch.distributed as dist

import switch_kernels as sk
from tests.distributed.comparison import assert_same_step, sharded_copy
from tests.support.layers import make_layer

# All checks share these, since each new variant of a kernel takes a while to compile.
OPTIONS = {"top_k": 2, "expert_bias": True, "balance_bias": True, "z_loss_weight": 0.1}
TOKENS, EXPERTS_PER_RANK, CAPACITY = 64, 4, 24


def make_pair(mesh, **mode):
    whole = make_layer("cpu", experts=EXPERTS_PER_RANK * mesh.size(), **OPTIONS, **mode)
    return sharded_copy(whole, mesh), whole, [TOKENS] * mesh.size()


@contextlib.contextmanager
def without_host_syncs():
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def fixed_capacity(mesh):
    sharded, whole, tokens = make_pair(mesh, capacity=CAPACITY)
    own, joined = assert_same_step(sharded, whole, tokens)
    with without_host_syncs():
        sharded.rebalance(own.counts, rate=0.05)
    whole.rebalance(joined.counts, rate=0.05)
    assert torch.equal(sharded.router.choice_bias.cpu(), whole.router.choice_bias)
    assert_same_step(sharded, whole, tokens, around=without_host_syncs)


def capacity_factor(mesh):
    assert_same_step(*make_pair(mesh, capacity_factor=0.75))


def no_capacity(mesh):
    assert_same_step(*make_pair(mesh, capacity_factor=None))


def compiled(mesh):
    sharded, whole, tokens = make_pair(mesh, capacity=CAPACITY)
    backend = "inductor" if mesh.device_type == "cuda" else "aot_eager"
    run = torch.compile(sharded, backend=backend, fullgraph=True)
    assert_same_step(sharded, whole, tokens, run)
    assert_same_step(sharded, whole, tokens, run, without_host_syncs)


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        assert sk.implementation(device) == "kernels"
    dist.init_process_group(backend, timeout=datetime.timedelta(minutes=2))
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for check in (fixed_capacity, capacity_factor, no_capacity, compiled):
        torch.manual_seed(0)
        start = time.perf_counter()
        check(mesh)
        if dist.get_rank() == 0:
            where = f"{mesh.size()} {backend} rank(s), {time.perf_counter() - start:.1f} s"
            print(f"passed: {check.__name__} ({where})", flush=True)
    dist.destroy_process_group()
    if device == "cpu":
        os._exit(0)  # gloo's threads can abort Python's shutdown (pytorch#190489)


if __name__ == "__main__":
    main()

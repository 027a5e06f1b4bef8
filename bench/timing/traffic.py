"""Counts the bytes that each rank of a sharded layer sends, on real processes over gloo."""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import switch_kernels as sk
from bench.cases import BF16, Case, parse_case
from bench.data import draw_tokens, draw_weight
from bench.tables import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--case", type=parse_case, default="small", help="T is per rank")


class _SentBytes(TorchDispatchMode):
    """Counts what each all-to-all sends to other ranks, in forward and backward."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith("all_to_all_single"):
            source, _, sent, _ = args
            leaving = sum(sent) - sent[dist.get_rank()]
            self.total += leaving * source.shape[1:].numel() * source.element_size()
        return func(*args, **(kwargs or {}))


def _count(case: Case, factor: float | None) -> tuple[int, int]:
    """This rank's all-to-all bytes in one step, and the least: two rows per token that crosses."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layer = sk.SwitchLayer(case.width, 8, case.experts, capacity_factor=factor, dtype=BF16)
    weight = layer.router.weight.data = draw_weight(case, torch.device("cpu")).detach()
    torch.manual_seed(rank + 1)
    x = draw_tokens(case, weight).requires_grad_()
    sk.distributed.shard_experts(layer, dist.init_device_mesh("cpu", (ranks,)))
    with _SentBytes() as sent:
        output, loss, routing = layer(x)
        (output.sum() + loss).backward()
    kept = routing.kept.view(ranks, -1).sum(1)
    arriving = torch.empty_like(kept)
    dist.all_to_all_single(arriving, kept)
    travelling = (kept + arriving).sum() - 2 * kept[rank]
    return sent.total, 2 * int(travelling) * case.width * x.element_size()


def _rank(rank: int, ranks: int, case: Case, store: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    rows = []
    for factor in dict.fromkeys((case.capacity_factor, None)):
        counts: list[Any] = [None] * ranks
        dist.all_gather_object(counts, _count(case, factor))
        rows += [
            (factor or "none", sender, sent, least, f"{sent / least:.3f}" if least else None)
            for sender, (sent, least) in enumerate(counts)
        ]
    if rank == 0:
        print(
            table(("capacity factor", "rank", "bytes sent", "minimum", "ratio"), rows), flush=True
        )
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can abort Python's shutdown (pytorch#190489)


def main(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(
            _rank, (args.ranks, args.case, Path(folder, "store")), args.ranks
        )
    return 0

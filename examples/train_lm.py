"""Trains a small byte-level transformer with Switch layers on a text file.

python examples/train_lm.py [text file]
python examples/train_lm.py --top-k 2 --balance bias            # no auxiliary loss
torchrun --nproc-per-node 2 examples/train_lm.py [text file]    # experts spread over the ranks
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from matplotlib.backend_bases import FigureCanvasBase
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from tqdm import tqdm

import switch_kernels as sk

CONTEXT = 64
HEADS = 4


class Block(nn.Module):
    """Causal attention, then a Switch layer."""

    def __init__(self, width: int, experts: int, **options: Any) -> None:
        super().__init__()
        self.attention_norm, self.switch_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.switch = sk.SwitchMLP(
            width, 2 * width, experts, activation="gelu", z_loss_weight=1e-3, **options
        )

    def forward(self, h: Tensor) -> Tensor:
        q, k, v = (
            self.qkv(self.attention_norm(h)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + self.project(mixed.transpose(1, 2).flatten(2))
        return self.switch(self.switch_norm(h), residual=h)


class LanguageModel(nn.Module):
    def __init__(self, width: int = 96, layers: int = 2, experts: int = 8, **options: Any) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.position = nn.Parameter(0.1 * torch.randn(CONTEXT, width))
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, experts, **options) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor, list[sk.Routing]]:
        """The next-byte loss on `[batch, CONTEXT + 1]` bytes, the routers' loss and routings."""
        with sk.collect() as routed:
            h = self.blocks(self.embed(windows[:, :-1]) + self.position)
        task_loss = F.cross_entropy(self.head(h).flatten(0, 1), windows[:, 1:].flatten())
        return task_loss, routed.loss, routed.routings


def switch_layers(model: nn.Module) -> list[sk.SwitchMLP]:
    return [module for module in model.modules() if isinstance(module, sk.SwitchMLP)]


def layer_options(top_k: int = 1, balance: str = "loss", jitter: float = 0.0) -> dict[str, Any]:
    return {
        "top_k": top_k,
        "normalize": top_k > 1,
        "aux_loss_weight": 1e-2 if balance == "loss" else 0.0,
        "balance_bias": balance == "bias",
        "jitter": jitter,
    }


def load_text(path: Path | None) -> tuple[Tensor, Tensor]:
    """The first nine tenths of the bytes for training, and the rest held out."""
    # Python's help topics repeat whole paragraphs, which would leak into the held-out part.
    default = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    text = path.read_bytes() if path else default.encode()
    if len(text) < 10 * (CONTEXT + 1):
        raise ValueError(f"{path} has {len(text)} bytes; at least {10 * (CONTEXT + 1)} are needed")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    split = len(data) * 9 // 10
    return data[:split], data[split:]


def sample(data: Tensor, batch: int, generator: torch.Generator | None = None) -> Tensor:
    starts = torch.randint(len(data) - CONTEXT, (batch,), generator=generator)
    return data.unfold(0, CONTEXT + 1, 1)[starts].long()


def unigram_entropy(data: Tensor) -> float:
    return float(torch.special.entr(data.bincount() / len(data)).sum())


def imbalance(routings: list[sk.Routing]) -> float:
    return max(float(each.counts.max() / each.counts.float().mean()) for each in routings)


def rebalance(model: nn.Module, routings: list[sk.Routing]) -> None:
    """Moves the layers' choice biases, if they have any, toward an even load."""
    for layer, routing in zip(switch_layers(model), routings, strict=True):
        if layer.router.choice_bias is not None:
            layer.rebalance(routing.counts, rate=3e-3)  # high, like the learning rate


def train(
    model: nn.Module, data: Tensor, steps: int, batch: int, device: torch.device, bf16: bool = False
) -> list[float]:
    """Returns each step's loss. Each rank draws its own `batch` windows."""
    ranks, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    torch.manual_seed(1 + rank)
    batches = torch.Generator().manual_seed(1 + rank)  # the same ones with jitter as without
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, (1 + math.cos(math.pi * step / steps)) / 2)
    )
    start, losses = time.perf_counter(), []
    for step in (progress := tqdm(range(1, steps + 1), unit="step", disable=rank > 0)):
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            task_loss, router_loss, routings = model(sample(data, batch, batches).to(device))
        (task_loss + router_loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        rebalance(model, routings)
        losses.append(task_loss.detach())
        if step % 10 == 0:  # reading a value waits for the GPU
            dropped = torch.stack([routing.drop_rate for routing in routings]).mean().item()
            rate = step * ranks * batch * CONTEXT / (time.perf_counter() - start)
            status = f"loss {task_loss.item():.3f}, dropped {dropped:.1%}, {rate:,.0f} tokens/s"
            progress.set_postfix_str(status, refresh=False)
    return torch.stack(losses).tolist()


def spread_over_ranks(model: LanguageModel, device: torch.device) -> None:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for layer in switch_layers(model):
        sk.distributed.shard_experts(layer, mesh)
    fully_shard(model, mesh=mesh)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--batch", type=int, default=32, help="windows per step, over all ranks")
    parser.add_argument("--plot", type=Path, default=Path("routing_report.png"))
    parser.add_argument("--top-k", type=int, default=1, help="experts per token, of 8")
    parser.add_argument(
        "--balance",
        choices=("loss", "bias", "none"),
        default="loss",
        help="what evens out the load: the auxiliary loss (default) or a bias on the choice",
    )
    parser.add_argument("--jitter", type=float, default=0.0, help="noise on the router's input")
    parser.add_argument(
        "--bf16", action=argparse.BooleanOptionalAction, help="autocast; default: on a GPU"
    )
    return parser


def main() -> None:
    args = (parser := make_parser()).parse_args()
    if min(args.steps, args.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    if not args.plot.parent.is_dir() or args.plot.is_dir():
        parser.error(f"--plot must be a file in a folder that exists, got {args.plot}")
    if args.plot.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--plot must end in an image format such as .png or .svg, got {args.plot}")
    torch.manual_seed(0)
    try:
        training, held_out = load_text(args.text)
        model = LanguageModel(**layer_options(args.top_k, args.balance, args.jitter))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    ranks, leader = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    model.to(device)
    if ranks > 1:
        spread_over_ranks(model, device)
    if leader:
        print(f"Training on {device} with the {sk.implementation(device)}, on {ranks} rank(s).")
    bf16 = device.type == "cuda" if args.bf16 is None else args.bf16
    train(model, training, args.steps, max(1, args.batch // ranks), device, bf16)

    with torch.no_grad():  # on every rank, since each holds some of the experts
        windows = held_out.unfold(0, CONTEXT + 1, CONTEXT)[:1024].long().to(device)
        loss, _, routings = model.eval()(windows)
    if leader:
        report = sk.routing_report(routings[-1])
        report.plot().savefig(args.plot)
        print(f"The last layer on held-out text (plot in {args.plot}):\n{report}")
        print(f"The busiest expert of any layer has {imbalance(routings):.2f} times an even load.")
        entropy = unigram_entropy(held_out)
        print(f"Held-out loss {loss:.3f} nats per byte; unigram entropy {entropy:.3f}.")
    if ranks > 1:
        dist.destroy_process_group()
        if device.type == "cpu":  # gloo's threads can abort Python's shutdown (pytorch#190489)
            sys.stdout.flush()
            os._exit(0)


if __name__ == "__main__":
    main()

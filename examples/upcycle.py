"""Turns a pretrained language model into a Switch model, fine-tunes it, saves it and loads it.

python examples/upcycle.py [UTF-8 text file]
python examples/upcycle.py --model HuggingFaceTB/SmolLM2-135M    # GPT-2 or Llama style
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from safetensors.torch import load_model
from torch import Tensor, nn
from tqdm import trange
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import switch_kernels as sk

CONTEXT = 128
HELD_OUT_WINDOWS = 16
GPT2_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu": "gelu", "relu": "relu"}


def switch_mlp(mlp: Any, config: Any) -> nn.Module:
    """A Switch layer that computes what this dense MLP does."""
    if config.model_type == "gpt2" and config.activation_function in GPT2_ACTIVATIONS:
        layer = sk.SwitchMLP.from_dense(
            mlp.c_fc.weight.T,  # GPT-2 stores [in, out]
            mlp.c_proj.weight.T,
            config.switch_experts,
            b_in=mlp.c_fc.bias,
            b_out=mlp.c_proj.bias,
            activation=GPT2_ACTIVATIONS[config.activation_function],
        )
        return nn.Sequential(layer, mlp.dropout)
    gated = hasattr(mlp, "gate_proj") and len(list(mlp.parameters())) == 3
    if gated and getattr(config, "hidden_act", None) == "silu":
        w_in = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        return sk.SwitchMLP.from_dense(
            w_in, mlp.down_proj.weight, config.switch_experts, activation="swiglu"
        )
    raise ValueError(f"{type(mlp).__name__} is neither GPT-2's MLP nor a SwiGLU without biases")


def upcycle(model: Any, experts: int) -> Any:
    model.config.switch_experts = experts  # saved with the model, for `load`
    for block in [module for module in model.modules() if hasattr(module, "mlp")]:
        block.mlp = switch_mlp(block.mlp, model.config)
    return sk.hf.add_router_loss(model)


def load(folder: Path) -> Any:
    """Builds the same modules, and then fills them."""
    config = AutoConfig.from_pretrained(folder)
    model = upcycle(AutoModelForCausalLM.from_config(config), config.switch_experts)
    load_model(model, folder / "model.safetensors")
    return model


def read_windows(path: Path | None, tokenizer: Any) -> tuple[Tensor, Tensor]:
    """Windows of tokens for training, and some from the last tenth of the text, held out."""
    # Python's help topics repeat whole paragraphs, which would leak into the held-out part.
    default = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        text = path.read_text(encoding="utf-8-sig") if path else default
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < 10 * CONTEXT:
        raise ValueError(f"{path} has {len(ids)} tokens; at least {10 * CONTEXT} are needed")
    windows = ids.unfold(0, CONTEXT, CONTEXT)
    split = len(windows) * 9 // 10
    return windows[:split], windows[split:][:HELD_OUT_WINDOWS]


class Result(NamedTuple):
    loss: float
    counts: list[Tensor]  # by layer


@torch.no_grad()
def evaluate(name: str, model: Any, windows: Tensor) -> Result:
    windows = windows.to(model.device)
    with sk.collect() as routed:
        loss = model.eval()(windows, labels=windows).loss.item()
    print(f"Held-out loss, {name + ':':<12} {loss:.4f}")
    return Result(loss, [routing.counts.cpu() for routing in routed.routings])


def fine_tune(model: Any, windows: Tensor, steps: int, batch: int) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    for _ in (progress := trange(steps, unit="step")):
        ids = windows[torch.randint(len(windows), (batch,))].to(model.device)
        loss = model(ids, labels=ids).loss  # with the routers' loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)


def plot_load(results: dict[str, Result]) -> Figure:
    """For each result, a bar for each layer that is split by expert."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True)
    for axes, (title, result) in zip(panels, results.items(), strict=True):
        counts = torch.stack(result.counts)
        shares = counts / counts.sum(1, keepdim=True)
        for expert, (share, top) in enumerate(zip(shares.T, shares.cumsum(1).T, strict=True)):
            axes.bar(range(len(counts)), share, bottom=top - share, label=str(expert))
        axes.set(title=f"{title} (loss {result.loss:.2f})", xlabel="Layer", ylim=(0, 1))
        axes.locator_params("x", integer=True)
    panels[0].set_ylabel("Share of held-out tokens")
    panels[0].yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=panels[0].containers, title="Expert", loc="outside right upper")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help topics")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--experts", type=int, default=4)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4, help=f"windows of {CONTEXT} tokens")
    parser.add_argument("--out", type=Path, default=Path("upcycled"), help="for model and plot")
    args = parser.parse_args()
    if min(args.experts, args.steps, args.batch) < 1:
        parser.error("--experts, --steps and --batch must be at least 1")
    if args.out.resolve() == Path(args.model).resolve():
        parser.error("--out is the folder of --model, and would overwrite it")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        training, held_out = read_windows(args.text, tokenizer)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
        if hasattr(model.config, "switch_experts"):
            raise ValueError(f"--model must be a dense model, and {args.model} is upcycled")
        evaluate("dense", model, held_out)
        upcycle(model, args.experts)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    before = evaluate("upcycled", model, held_out)
    fine_tune(model, training, args.steps, args.batch)
    evaluate("fine-tuned", model, held_out)

    model.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    after = evaluate("loaded", load(args.out).to(device), held_out)
    plot_load({"Upcycled": before, "Fine-tuned": after}).savefig(args.out / "load.png")
    print(f"The model is in {args.out}, and the experts' load in {args.out / 'load.png'}.")


if __name__ == "__main__":
    main()

"""Wrote the files here, at commit 426153c on torch 2.11. Later versions must keep loading them.

In this folder: `torchrun --nproc-per-node 2 write.py`.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import switch_kernels as sk

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    layer = sk.SwitchLayer(8, 8, 4, activation="swiglu", router_bias=True, capacity_factor=1.0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    x = torch.randn(24, 8)
    with torch.no_grad():
        output, loss, _ = layer(x)
    if dist.get_rank() == 0:
        saved = {"state": layer.state_dict(), "x": x, "output": output, "loss": loss}
        torch.save(saved, "plain.pt")
    sk.distributed.shard_experts(layer, dist.init_device_mesh("cpu", (2,)))
    dcp.save(layer.state_dict(), checkpoint_id="sharded")
    os._exit(0)

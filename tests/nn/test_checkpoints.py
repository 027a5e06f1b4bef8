"""Checkpoints that the first release wrote keep loading, and give that release's results."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import switch_kernels as sk
from tests.support import oracle

FOLDER = Path(__file__).parent / "checkpoints"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("sharded", [False, True])
def test_a_checkpoint_of_the_first_release(device, sharded):
    saved = torch.load(FOLDER / "plain.pt")
    layer = sk.SwitchLayer(8, 8, 4, activation="swiglu", router_bias=True, capacity_factor=1.0)
    state = layer.state_dict() if sharded else saved["state"]
    if sharded:
        dcp.load(state, checkpoint_id=FOLDER / "sharded")
    layer.load_state_dict(state)
    output, loss, routing = layer.to(device)(saved["x"].to(device))
    assert routing.drop_rate > 0
    oracle.assert_close(output, saved["output"], 1e-4)
    oracle.assert_close(loss, saved["loss"], 1e-4)

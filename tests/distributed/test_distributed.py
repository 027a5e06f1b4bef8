"""Expert parallelism and DDP on two and four processes. The assertions are in `scenarios.py`."""

import pytest

from tests.distributed import scenarios
from tests.distributed.ranks import Ranks
from tests.support.steps import name_of

pytestmark = pytest.mark.xdist_group("ranks")

MODES = [{"capacity_factor": 1.0}, {"capacity": 2, "priority": "gate"}, {"capacity_factor": None}]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pools = {size: Ranks(size, lambda: tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.mark.parametrize("options", MODES, ids=name_of)
@pytest.mark.parametrize("tokens", [(12, 12), (8, 5), (0, 9), (0, 0), (9, 0, 16, 1)], ids=str)
def test_any_batch_sizes_match_one_process(ranks, tokens, options):
    ranks[len(tokens)].run(scenarios.layer_matches_one_process, tokens, options)


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("collapse", [False, True])
def test_both_modes_and_every_token_to_rank_0(ranks, training, collapse, emulated):
    ranks[2].run(
        scenarios.layer_matches_one_process,
        (40, 0 if collapse else 7),
        {},
        training,
        collapse,
        emulated,
    )


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("shape", [(2,), (4,), (2, 2)], ids=str)
def test_fsdp(ranks, shape, bf16):
    ranks[2 if shape == (2,) else 4].run(scenarios.trains_like_one_process_under_fsdp, shape, bf16)


@pytest.mark.parametrize(("wrap_layer", "saving"), [(True, False), (False, True)])
def test_fsdp_around_the_layer_and_checkpointing(ranks, wrap_layer, saving):
    ranks[2].run(scenarios.trains_like_one_process_under_fsdp, (2,), False, wrap_layer, saving)


def test_custom_experts_and_subclasses(ranks):
    ranks[2].run(scenarios.custom_experts_and_subclasses)


def test_host_reads(ranks):
    ranks[2].run(scenarios.only_the_documented_host_reads)


@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
def test_initialisation(ranks, shape, meta, same_seed):
    ranks[4].run(scenarios.replicas_agree_and_experts_differ, shape, meta, same_seed)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_two_ranks_loads_on_one_and_four(ranks, tmp_path):
    ranks[2].run(scenarios.save, tmp_path)
    scenarios.load(tmp_path)
    ranks[4].run(scenarios.load, tmp_path)


def test_refusals(ranks):
    ranks[4].run(scenarios.refusals)
    ranks[2].run(scenarios.sharding_after_ddp_is_refused)


@pytest.mark.parametrize("emulated", [False, True])
def test_ddp_without_sharding(ranks, emulated):
    ranks[2].run(scenarios.unsharded_layer_under_ddp, emulated)


def test_a_patched_hugging_face_model_under_fsdp(ranks):
    ranks[2].run(scenarios.patched_model_under_fsdp)

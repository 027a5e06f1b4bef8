"""Everything that is timed, by name: the package itself and its peers."""

from bench.peers.base import Contender
from bench.peers.deepspeed import DeepSpeed
from bench.peers.hugging_face import (
    BatchedBlock,
    BatchedExperts,
    GroupedExperts,
    PatchedBlock,
    SonicExperts,
    StockBlock,
)
from bench.peers.indexing import Indexing, PaddedLayer
from bench.peers.layer import LayerContender
from bench.peers.liger import Liger
from bench.peers.megablocks import MegaBlocks
from bench.peers.megatron import Megatron, MegatronWithTE
from bench.peers.own import ComposedLayer, FusedLayer, Kernels, Reference
from bench.peers.transformer_engine import TEGroupedLayer
from bench.results import OURS

COMPILED = "-compiled"  # the suffix of those that run under torch.compile

ROUTERS: dict[str, type[Contender]] = {
    OURS: Kernels,
    "megatron": Megatron,
    "te-permutation": MegatronWithTE,
    "megablocks": MegaBlocks,
    "deepspeed": DeepSpeed,
    f"indexing{COMPILED}": Indexing,
    f"megatron{COMPILED}": Megatron,
    "reference": Reference,
    f"reference{COMPILED}": Reference,
}
LAYERS: dict[str, type[LayerContender]] = {
    OURS: FusedLayer,
    "composed": ComposedLayer,
    "transformers-grouped": GroupedExperts,
    "transformers-batched": BatchedExperts,
    "te-grouped": TEGroupedLayer,
    "liger": Liger,
    "sonicmoe": SonicExperts,
    f"padded{COMPILED}": PaddedLayer,
}
BLOCKS: dict[str, type[LayerContender]] = {
    OURS: PatchedBlock,
    "stock": StockBlock,
    "stock-batched": BatchedBlock,
}

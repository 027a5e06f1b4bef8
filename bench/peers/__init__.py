"""Everything that the package is timed against."""

from bench.peers.base import Contender
from bench.peers.deepspeed import DeepSpeed
from bench.peers.megablocks import MegaBlocks
from bench.peers.megatron import Megatron, TEPermutation
from bench.peers.own import Indexing, Kernels, Reference

OURS = "switch_kernels"
COMPILED = "-compiled"  # the suffix of those that run under torch.compile

CONTENDERS: dict[str, type[Contender]] = {
    OURS: Kernels,
    "reference": Reference,
    "megatron": Megatron,
    "te-permutation": TEPermutation,
    "megablocks": MegaBlocks,
    "deepspeed": DeepSpeed,
    f"reference{COMPILED}": Reference,
    f"indexing{COMPILED}": Indexing,
    f"megatron{COMPILED}": Megatron,
}

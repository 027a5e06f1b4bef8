"""Everything that the package is timed against."""

from bench.contenders.base import Contender
from bench.contenders.deepspeed import DeepSpeed
from bench.contenders.megablocks import MegaBlocks
from bench.contenders.megatron import Megatron, TEPermutation
from bench.contenders.own import Indexing, Kernels, Reference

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

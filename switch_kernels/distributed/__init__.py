"""Expert parallelism: a layer's experts spread over the ranks of a `DeviceMesh`."""

from switch_kernels.distributed.sharding import shard_experts

__all__ = ["shard_experts"]

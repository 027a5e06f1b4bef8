"""Shares two pools of processes among the tests of this folder."""

import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    """`ranks[size].run(function, *args)` calls a module-level function on 2 or 4 processes."""
    pools = {size: Ranks(size, lambda: tmp_path_factory.mktemp("ranks")) for size in (2, 4)}
    yield pools
    for pool in pools.values():
        pool.stop()

"""The rank and the collective operations of one process in a job, without a dependency on Lightning."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from detinfuse.utils.cache import DiskCache

T = TypeVar("T")

# Ranks synchronize after this many items each, so that a rank's failure stops the others within one shard.
ITEMS_PER_SHARD = 128


class DistributedContext(NamedTuple):
    """One process of a job. The defaults describe a job with a single process.

    Args:
        device: This process's device. None is a GPU if there is one, and otherwise the CPU.
        rank: The global rank.
        world_size: The number of ranks.
        barrier: Blocks until every rank has called it.
        broadcast: `broadcast(value, source=0)` returns the `value` of rank `source` on every rank.
        local_rank: The rank within this node.
        worker_count: The setting `workers`: how many processes load images for this rank. None selects a default.
    """

    device: str | None = None
    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], None] = lambda: None
    broadcast: Callable[..., Any] = lambda value, source=0: value
    local_rank: int = 0
    worker_count: int | None = None

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order."""
        return [self.broadcast(value, source) for source in range(self.world_size)]

    def has_shared_store(self) -> bool:
        """Return whether every rank can read the store entries that the others write. All ranks must call this."""
        cache = DiskCache("ranks")
        probe_key = uuid.uuid4().hex
        cache.put(probe_key, b"probe")
        reads_all_probes = all(cache.get(key) for key in self.all_gather(probe_key))
        is_shared = all(self.all_gather(reads_all_probes))
        with suppress(OSError):
            cache.remove(probe_key)
        return is_shared

    def run_serially(self, function: Callable[[], object]) -> None:
        """Call `function` on every rank, on one rank of each node at a time. All ranks must call this."""
        max_local_rank = max(self.all_gather(self.local_rank))
        for active_local_rank in range(max_local_rank + 1):
            if active_local_rank == self.local_rank:
                function()
            self.barrier()

    def split_into_shards(self, items: Sequence[T]) -> list[Sequence[T]]:
        """Return this rank's part of `items` in shards of at most `ITEMS_PER_SHARD`. All ranks get as many shards."""
        global_shard_size = ITEMS_PER_SHARD * self.world_size
        return [
            items[start + self.rank : start + global_shard_size : self.world_size]
            for start in range(0, len(items), global_shard_size)
        ]

    def iter_shards(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        """Yield each shard of `split_into_shards`, with a barrier after it."""
        for shard in self.split_into_shards(items):
            yield shard
            self.barrier()

"""Running Python's cyclic garbage collector less often while libraries are imported and models are built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# With the default thresholds, the collector traverses PyTorch's and transformers' objects many times during import.
GC_THRESHOLDS = (50_000, 20)


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Raise the collector's thresholds to `GC_THRESHOLDS` within the block, or the decorated function."""
    previous_thresholds = gc.get_threshold()
    # 0 disables the collector. Of several nested or concurrent blocks, only the first changes and restores anything.
    if not 0 < previous_thresholds[0] < GC_THRESHOLDS[0]:
        yield
        return
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)

"""The wall time that this process has spent in each stage of its work, and its peak memory."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STAGE_SECONDS: dict[str, float] = defaultdict(float)


@contextmanager
def measure_stage(stage: str) -> Iterator[None]:
    """Add the block's wall time to `STAGE_SECONDS[stage]`, excluding the time of any nested stage."""
    start_time = time.perf_counter()
    seconds_before = sum(STAGE_SECONDS.values())
    try:
        yield
    finally:
        nested_seconds = sum(STAGE_SECONDS.values()) - seconds_before
        STAGE_SECONDS[stage] += time.perf_counter() - start_time - nested_seconds


def pop_resource_usage() -> dict[str, Any]:
    """Return the `seconds` of each stage and the process's `peak_memory_gb`, and reset the stage timers."""
    seconds = {stage: round(value, 3) for stage, value in STAGE_SECONDS.items()}
    STAGE_SECONDS.clear()
    # `ru_maxrss` is in bytes on macOS, and in kibibytes on Linux.
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return {"seconds": seconds, "peak_memory_gb": round(peak_bytes / 1e9, 2)}

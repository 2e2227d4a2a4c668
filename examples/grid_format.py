"""A detection text format that gives each box's cell in a grid, in fewer tokens than its coordinates."""

from collections import defaultdict
from string import ascii_uppercase
from typing import Annotated

from pydantic import Field

from detinfuse import TextFormat
from detinfuse.data.detections import Detections


class GridFormat(TextFormat):
    """Writes "Objects in a 3x3 grid: cup 2 (A1 C2), fork 1 (B3)." A1 is the top left cell, and C1 the top right one.

    Args:
        size: The number of columns and of rows.
    """

    def __init__(self, size: Annotated[int, Field(ge=1, le=26)] = 3) -> None:
        self.size = size

    def format_objects(self, detections: Detections, limit: int | None = None) -> str:
        cells_by_class = defaultdict(list)
        for label, center in zip(detections.labels, detections.centers, strict=True):
            column, row = (min(int(coordinate * self.size), self.size - 1) for coordinate in center)
            cells_by_class[label].append(f"{ascii_uppercase[column]}{row + 1}")
        entries = []
        for label, cells in cells_by_class.items():
            positions = f" ({' '.join(cells[:limit])})" if limit != 0 else ""
            entries.append(f"{label} {len(cells)}{positions}")
        return f"Objects in a {self.size}x{self.size} grid: {', '.join(entries)}."

"""Readers for question tables and conversation files. Each `Row` carries its file and position for error messages."""

from detinfuse.data.tables.reading import read_rows
from detinfuse.data.tables.row import Row

__all__ = ["Row", "read_rows"]

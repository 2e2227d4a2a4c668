"""Show the size of the store (the disk cache), or prune it. Pruned entries are recomputed when they are next needed.

detinfuse store --prune features
"""

import argparse

from detinfuse.cli.arguments import CommandParser
from detinfuse.tools.store import CACHE_DESCRIPTIONS, scan_cache
from detinfuse.utils.cache import get_store_directory
from detinfuse.utils.table import Table


def add_arguments(parser: CommandParser) -> None:
    parser.add_argument(
        "--prune", nargs="+", default=[], choices=[*CACHE_DESCRIPTIONS, "all"], help="the kinds of entry to delete"
    )
    parser.add_argument(
        "--older_than", type=float, default=0, metavar="DAYS", help="delete only entries older than DAYS days"
    )


def execute_command(arguments: argparse.Namespace) -> None:
    rows = []
    for kind, description in CACHE_DESCRIPTIONS.items():
        should_prune = kind in arguments.prune or "all" in arguments.prune
        usage = scan_cache(kind, max_age_days=arguments.older_than if should_prune else None)
        megabytes = usage.size_bytes / 1e6
        rows.append([kind, f"{usage.entry_count:,}", f"{megabytes:,.1f}", f"{usage.removed_count:,}", description])
    print(get_store_directory())
    Table(["Kind", "Entries", "MB", "Removed", "Content"], rows).print_table()

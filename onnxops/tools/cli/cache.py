from __future__ import annotations

import argparse

from ...store import folder
from ...system import caching
from ...system.source import cache_root
from . import OK, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all that onnxops keeps there, and nothing else")


def run(args: argparse.Namespace) -> int:
    freed = folder.clear() if args.clear else None
    place, size, limit = cache_root(), folder.size(), caching.limit()
    if args.json:
        output.print_json({"folder": place, "bytes": size, "limit_bytes": limit, "freed_bytes": freed})
    elif not place:
        output.say("The cache is off.")
    else:
        sizes = {"size": size, "limit": limit} | ({} if freed is None else {"freed": freed})
        output.table(["", ""], [("folder", place), *((title, output.size(count)) for title, count in sizes.items())])
    return OK

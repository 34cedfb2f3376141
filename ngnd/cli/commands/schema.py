"""ngn schema"""

from __future__ import annotations

import argparse
import json

from ngnd.core.definitions.json_schema import json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Save it outside the tasks' folder, and begin a definition with:\n"
        "  # yaml-language-server: $schema=PATH"
    )
    parser.add_argument(
        "--json", action="store_true", help="has no effect, as the output is always JSON"
    )


def run(args: argparse.Namespace) -> int:
    print(json.dumps(json_schema(), indent=2))
    return 0

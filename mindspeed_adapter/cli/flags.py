"""`flags`: every launch flag that the adapter adds or changes, with its status."""

import argparse
import json

from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.features import all_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print an array of objects")


def run(args: argparse.Namespace) -> int:
    rows: dict[str, dict[str, str]] = {}
    for flag in all_flags():
        # Some of upstream's flags are refused only with one value, which follows their name.
        name, _, case = flag.name.partition(" ")
        note = f"Refused when it is {case}. {flag.note}" if case else flag.note
        if name not in rows:
            rows[name] = {"flag": name, "status": flag.status, "note": note}
        elif case:
            rows[name]["note"] += f" {note}"
        if flag.default is True:
            off = f"--no-{name[2:]}"
            rows[off] = {"flag": off, "status": flag.status, "note": f"Turns `{name}` off."}
    listed = [rows[name] for name in sorted(rows)]
    print(json.dumps(listed, indent=2) if args.json else markdown_table(listed))
    return 0

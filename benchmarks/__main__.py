"""Run the benchmarks, print their tables, and write them as Markdown and JSON."""

import argparse
import importlib
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from mindspeed_adapter import platforms
from mindspeed_adapter.cli.table import markdown_table
from mindspeed_adapter.patches.releases import megatron_version

NAMES = [
    "counted",
    "dense",
    "lengths",
    "moe",
    "overlap",
    "pipeline",
    "optimizer",
    "context",
    "mamba",
    "mamba_lengths",
    "delta",
    "sparse",
    "sparse_lengths",
    "lora",
    "weight_sync",
    "learning",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("out/bench"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    args.output.mkdir(parents=True, exist_ok=True)

    setting = {
        "platform": platforms.current().name,
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "megatron-core": megatron_version(),
        **{name: version(name) for name in ("torch", "transformers")},
    }
    report = ", ".join(f"{name}: {value}" for name, value in setting.items()) + "\n"
    print(report)
    tables = {}
    for name in args.names or NAMES:
        module = importlib.import_module(f"benchmarks.{name}")
        tables[name] = module.measure()
        title = (module.__doc__ or name).splitlines()[0]
        section = f"\n## {name}\n\n{title}\n\n{markdown_table(tables[name])}\n"
        print(section, flush=True)
        report += section
    (args.output / "results.md").write_text(report)
    (args.output / "results.json").write_text(json.dumps({"setting": setting, **tables}, indent=2))
    print(f"Written to {args.output}/results.md and results.json.")


if __name__ == "__main__":
    main()

"""`try-scripts`: which launch scripts train, and what stops the others."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mindspeed_adapter import platforms
from mindspeed_adapter.data.options import positive
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.scripts.flags import Flags, read_launch

VERSION = 1  # Of the JSON.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a script, or a checkout to search")
    add("--json", action="store_true", help="print JSON, for programs")
    add("--jobs", type=positive, default=1, help="scripts at a time, of up to 16 ranks each")
    add("--timeout", type=positive, default=600, metavar="SECONDS", help="for one script")
    add("--logs", type=Path, metavar="DIR", help="a new folder for those that fail: logs and flags")


def find_scripts(paths: list[Path]) -> list[Path]:
    if missing := [path for path in paths if not path.exists()]:
        raise AdapterError(f"{missing[0]} does not exist. Name a script, or a folder of them.")
    found = [x for path in paths for x in (sorted(path.rglob("*.sh")) if path.is_dir() else [path])]
    # Those are for MindSpeed-LLM's other framework.
    return [x for x in found if x in paths or (x.is_file() and "examples/mindspore" not in str(x))]


def run(args: argparse.Namespace) -> int:
    launches: dict[Path, tuple[str, Flags]] = {}
    results: dict[Path, dict] = {}
    for path in find_scripts(args.paths):
        try:
            launches |= {path: found} if (found := read_launch(path)) else {}
        except (AdapterError, OSError) as error:
            results[path] = {"accepted": False, "trains": False, "note": str(error)}
    if not (launches or results):
        raise AdapterError(
            "No script there launches pretrain_gpt, posttrain_gpt or pretrain_mamba."
        )
    if args.logs and args.logs.exists():
        raise AdapterError(f"--logs {args.logs} exists. Name a new folder.")
    # Before torch loads: no device is touched, even on a host that has one.
    os.environ |= {platforms.VARIABLE: "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    from mindspeed_adapter.scripts import files, trial

    trial.CONTEXT.set_forkserver_preload(["mindspeed_adapter.scripts.preload"])

    def try_one(number: int, path: Path) -> dict:
        with tempfile.TemporaryDirectory(dir=shared) as folder:
            result = trial.try_launch(*launches[path], Path(shared), Path(folder), args.timeout)
            if args.logs and not result["trains"]:
                shutil.copytree(folder, args.logs / f"{number}-{path.stem}")
        print(_line(path, result), file=sys.stderr if args.json else sys.stdout, flush=True)
        return result

    for path, result in results.items():
        print(_line(path, result), file=sys.stderr if args.json else sys.stdout)
    with tempfile.TemporaryDirectory() as shared, ThreadPoolExecutor(args.jobs) as pool:
        files.write_shared(Path(shared))
        os.environ |= {
            "HF_ASSETS_CACHE": shared,
            "HF_HUB_OFFLINE": "1",
        }  # The fork server reads them.
        results |= zip(launches, pool.map(try_one, range(len(launches)), launches), strict=True)
    accepted, trained = (sum(x[name] for x in results.values()) for name in ("accepted", "trains"))
    if args.json:
        scripts = [{"script": str(path), **result} for path, result in results.items()]
        print(json.dumps({"version": VERSION, "scripts": scripts}))
    else:
        print(f"Of {len(results)} scripts, {accepted} are accepted and {trained} train.")
    return int(trained < len(results))


def _line(path: Path, result: dict) -> str:
    verdict = "trains" if result["trains"] else "fails" if result["accepted"] else "refused"
    return f"{verdict:8}{path}  {result['note']}".rstrip()

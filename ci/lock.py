"""Write the drift lock from the supported releases' own wheels, or check that it is current."""

import argparse
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from mindspeed_adapter.diagnostics.drift import LOCK, LOCK_VERSION, locked_targets
from mindspeed_adapter.patching.fingerprint import fingerprint

# 0.19.1 is not on PyPI.
RELEASES = ("0.19.0", "0.19.2")
CACHE = Path(__file__).parents[1] / ".cache" / "megatron"


def unpacked(release: str) -> Path:
    """A folder that holds that release's `megatron` package, downloaded once."""
    folder = CACHE / release
    if not folder.is_dir():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", scratch]
            subprocess.run([*download, f"megatron-core=={release}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                members = [name for name in wheel.namelist() if name.startswith("megatron/")]
                wheel.extractall(Path(scratch, "site"), members)
            Path(scratch, "site").rename(folder)
    return folder


def render() -> str:
    releases = {}
    for release in RELEASES:
        found = {target: fingerprint(unpacked(release), target) for target in locked_targets()}
        if gone := [target for target, value in found.items() if value is None]:
            sys.exit(f"megatron-core {release} does not define: {', '.join(gone)}")
        releases[release] = found
    return json.dumps({"version": LOCK_VERSION, "releases": releases}, indent=1) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if not parser.parse_args().check:
        LOCK.write_text(render())
    elif LOCK.read_text() != render():
        print("patches/lock.json is stale. Run `make lock`, and read the difference.")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

"""Releases of Megatron or another package, unpacked in `.cache`, to be read or put on the path."""

import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).parents[1] / ".cache" / "megatron"


def unpacked(release: str, name: str = "megatron-core") -> Path:
    """A folder that holds that release's package, downloaded once."""
    folder = (CACHE if name == "megatron-core" else CACHE.with_name(name)) / release
    folder.parent.mkdir(parents=True, exist_ok=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.is_dir():
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
            site = Path(scratch, "site")
            subprocess.run([*install, "--target", site, f"{name}=={release}"], check=True)
            site.rename(folder)
    return folder

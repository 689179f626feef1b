"""Whether the installed Megatron is still the one that the patches were written against."""

import importlib
import json
from importlib import resources
from pathlib import Path

from mindspeed_adapter.patches.megatron_import import megatron_folder, megatron_version
from mindspeed_adapter.patching.aliases import find_stale
from mindspeed_adapter.patching.fingerprint import compare, fingerprint
from mindspeed_adapter.patching.registry import PATCHES, SITES

LOCK = Path(str(resources.files("mindspeed_adapter.patches") / "lock.json"))
LOCK_VERSION = 1


def locked_targets() -> list[str]:
    """Megatron's. torch's are public API, and are checked against their signatures at import."""
    return sorted({patch.target for patch in PATCHES if patch.module.startswith("megatron.")})


def find_drift() -> list[str]:
    """Each target that is gone or has changed. This imports nothing, so any version will do."""
    folder = megatron_folder()
    if folder is None:
        return ["Megatron is not installed"]
    releases = json.loads(LOCK.read_text(encoding="utf-8"))["releases"]
    version = megatron_version()
    known = [releases[version]] if version in releases else list(releases.values())
    changes = {
        target: compare(
            fingerprint(folder.parent, target), [r[target] for r in known if target in r]
        )
        for target in locked_targets()
    }
    return [f"{target} {change}" for target, change in changes.items() if change]


def apply_all() -> None:
    """Import every patched module, so that each patch meets its target."""
    for module in dict.fromkeys(patch.module for patch in PATCHES):
        importlib.import_module(module)


def find_stale_aliases() -> list[str]:
    """Places in the loaded Megatron through which a call would miss its patch."""
    originals = {
        id(site.original): site.patches[0][0].target for site in SITES.values() if site.patches
    }
    return sorted(set(find_stale(originals, "megatron")))

"""Whether the installed Megatron is still the one that the patches were written against."""

import importlib
import json
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

from mindspeed_adapter.patches.releases import megatron_folder, megatron_version
from mindspeed_adapter.patching.aliases import find_stale
from mindspeed_adapter.patching.fingerprint import Fingerprint, compare, fingerprint
from mindspeed_adapter.patching.patch import minor
from mindspeed_adapter.patching.registry import PATCHES, SITES

LOCK = Path(str(resources.files("mindspeed_adapter.patches") / "lock.json"))
LOCK_VERSION = 1


def patch_targets(version: str) -> set[str]:
    """Megatron's. torch's are public API, and are checked against their signatures at import."""
    return {x.target for x in PATCHES if x.package == "megatron" and version in x.releases}


def locked() -> dict[str, Fingerprint]:
    """All that the adapter relies on in this Megatron or, if it is not locked, in the nearest."""
    releases = json.loads(LOCK.read_text(encoding="utf-8"))["releases"]
    version = megatron_version()
    earlier = [each for each in releases if minor(each) <= minor(version)]
    return releases.get(version) or releases[earlier[-1] if earlier else next(iter(releases))]


def find_drift() -> list[str]:
    """Each target that is gone or has changed. This imports nothing, so any version will do."""
    folder = megatron_folder()
    if folder is None:
        return ["Megatron is not installed"]
    known = locked()
    changes = {
        target: compare(fingerprint(folder.parent, target), known.get(target))
        for target in sorted({*known, *patch_targets(megatron_version())})
    }
    return [f"{target} {change}" for target, change in changes.items() if change]


def apply_all() -> None:
    """Import every patched module, so that each patch meets its target. Frameworks are optional."""
    own = [x for x in PATCHES if x.fits_release() and find_spec(x.package)]
    for module in dict.fromkeys(patch.module for patch in own):
        importlib.import_module(module)


def find_stale_aliases() -> list[str]:
    """Places in the loaded Megatron through which a call would miss its patch."""
    originals = {
        id(site.original): site.patches[0][0].target for site in SITES.values() if site.patches
    }
    return sorted(set(find_stale(originals, "megatron")))

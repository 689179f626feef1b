"""Fail unless every patch ran in some test. The argument is the trace that the tests wrote."""

import sys
from pathlib import Path

from mindspeed_adapter.patching.registry import PATCHES


def main(trace: str) -> int:
    ran = set(Path(trace).read_text(encoding="utf-8").splitlines())
    missed = [patch.name for patch in PATCHES if patch.name not in ran]
    for name in missed:
        print(f"No test runs {name}")
    print(f"Patch coverage: {len(PATCHES) - len(missed)} of {len(PATCHES)}.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

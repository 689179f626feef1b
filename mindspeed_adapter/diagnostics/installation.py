"""What is installed, and what about it is known to go wrong. This imports none of it."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from mindspeed_adapter.features import CUDA_PACKAGES
from mindspeed_adapter.patches.releases import megatron_folder, megatron_version, version_problem
from mindspeed_adapter.patching.imports import find_source
from mindspeed_adapter.platforms import npu

# Each torch_npu that the tests have run, with the CANN that it was released with.
PAIRED_CANN: dict[tuple[int, ...], str] = {(2, 12, 0): "9.1.0", (2, 13, 0): "9.2.0"}
OLDEST_CANN = (8, 5)
INSTALL = "Install torch 2.12.0 and torch_npu 2.12.0, or 2.13.0 of both."


def package(name: str) -> tuple[str, Path] | None:
    """The version and folder of torch or torch_npu, with the build tag that metadata omits."""
    source = find_source(f"{name}.version")
    if source is None:
        return None
    found = re.search(r"__version__ = ['\"](.+)['\"]", source.read_text(encoding="utf-8"))
    return found[1] if found else "unknown", source.parent


def cann() -> tuple[str, Path] | None:
    """The toolkit that `set_env.sh` has selected."""
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home or not os.path.isdir(home):
        return None
    for pattern in ("ascend_*_install.info", "*/ascend_*_install.info"):
        for info in sorted(Path(home).glob(pattern)):
            if found := re.search(r"^version=(.+)", info.read_text(errors="replace"), re.MULTILINE):
                return found[1].strip(), Path(home)
    return "unknown", Path(home)


def components() -> dict[str, tuple[str, Path] | None]:
    folder = megatron_folder()
    return {
        "megatron-core": (megatron_version(), folder) if folder else None,
        "torch": package("torch"),
        "torch_npu": package("torch_npu"),
        "CANN": cann(),
    }


def problems(wants_npu: bool) -> Iterator[str]:
    """Each with its remedy."""
    if problem := version_problem():
        yield problem
    if not wants_npu:
        return
    yield from npu.environment_problems()
    torch, torch_npu, toolkit = package("torch"), package("torch_npu"), cann()
    if torch_npu is None:
        yield "torch_npu is not installed. Install the `npu` extra."
    elif _release(torch_npu[0]) not in PAIRED_CANN:
        yield f"torch_npu {torch_npu[0]} has not been tested with the adapter. {INSTALL}"
    if torch and torch_npu and _release(torch[0]) != _release(torch_npu[0]):
        yield f"torch_npu {torch_npu[0]} does not match torch {torch[0]}. {INSTALL}"
    if torch and (torch[1] / "lib" / "libc10_cuda.so").exists():
        yield (
            f"torch {torch[0]} is a CUDA build, which torch_npu refuses. PyPI has those for x86-64 "
            "and aarch64 alike. Install the CPU build, as docs/ascend.md shows."
        )
    if toolkit is None:
        yield "ASCEND_HOME_PATH names no CANN toolkit. Install CANN, and source its set_env.sh."
    elif () < _release(toolkit[0]) < OLDEST_CANN:
        yield f"CANN {toolkit[0]} is too old for torch_npu 2.12 and later. Install CANN 9.1.0."


def notes(on_cuda: bool) -> Iterator[str]:
    """What works, but may not be what the user expects."""
    copies = dict.fromkeys(Path(entry, "megatron").resolve() for entry in sys.path)
    winner = megatron_folder()
    for copy in copies:
        if winner and copy != winner.resolve() and (copy / "core" / "package_info.py").is_file():
            yield (
                f"Megatron {megatron_version()} in {winner} hides {megatron_version(copy)} in "
                f"{copy}. To use the second, take the first off PYTHONPATH."
            )
    for name in ("mindspeed", "mindspeed_llm"):
        if find_source(name):
            yield f"{name} is installed, and patches the same code. Remove its import from scripts."
    for name in () if on_cuda else CUDA_PACKAGES:
        if find_source(name):
            yield f"{name} is hidden from Megatron, as it needs CUDA. You may uninstall it."
    torch_npu, toolkit = package("torch_npu"), cann()
    if torch_npu and toolkit:
        paired = PAIRED_CANN.get(_release(torch_npu[0]), toolkit[0])
        if _release(paired) != _release(toolkit[0]):
            yield f"torch_npu {torch_npu[0]} was released with CANN {paired}, not {toolkit[0]}."
    if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
        yield "ASCEND_LAUNCH_BLOCKING=1 turns the task queue off. Unset it when not debugging."


def _release(version: str) -> tuple[int, ...]:
    """(2, 12, 0) for 2.12.0.post2 or 2.12.0+cpu, and (8, 3) for 8.3.RC1."""
    return tuple(map(int, takewhile(str.isdecimal, re.split("[.+]", version)[:3])))

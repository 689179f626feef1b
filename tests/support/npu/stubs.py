"""Compile stand-ins for the CANN libraries that the wheel links against."""

import re
import shutil
import subprocess
from pathlib import Path

RUNTIME = Path(__file__).with_name("runtime.cpp")
SOURCES = (Path(__file__), RUNTIME)

# Stubbing the wheel's other binaries would make optional CANN features look present.
LOADED_AT_IMPORT = ("_C*.so", "lib/libtorch_npu.so", "lib/libtensorpipe.so", "lib/libnpu_*.so")

# The first holds every symbol. The others only depend on it, which is enough for `dlsym`.
LIBRARIES = (
    "libascendcl.so",
    "libhccl.so",
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libge_runner.so",
    "libgraph.so",
)

# torch_npu finds these by `dlsym` when it first needs them, so `nm` does not list them.
LOOKED_UP = (
    "aclSetCompileopt",
    "aclrtCtxSetSysParamOpt",
    "aclrtGetSysParamOpt",
    "aclrtSetDeviceSatMode",
    "aclrtSetOpExecuteTimeOut",
    "aclrtSetOpWaitTimeout",
    "aclrtSetStreamFailureMode",
    "aclrtSetStreamOverflowSwitch",
    "aclrtSetSysParamOpt",
    "aclrtSynchronizeDevice",
    "aclrtSynchronizeDeviceWithTimeout",
    "aclrtSynchronizeStreamWithTimeout",
)


def build(site: Path, target: Path) -> None:
    """Write `LIBRARIES` into `target` for the wheel unpacked in `site`."""
    binaries = [path for name in LOADED_AT_IMPORT for path in (site / "torch_npu").glob(name)]
    undefined = _run("nm", "-D", "--undefined-only", *binaries)
    names = {*re.findall(r" U ((?:acl|rt[A-Z]|Msprof)\w+)", undefined), *LOOKED_UP}
    names -= set(re.findall(r"(\w+)\(", RUNTIME.read_text()))

    source = target / "stubs.cpp"
    generated = (f'extern "C" int {name}() {{ return status(); }}\n' for name in sorted(names))
    source.write_text(RUNTIME.read_text() + "".join(generated))

    main, *others = LIBRARIES
    _link(target / main, source)
    for name in others:
        _link(target / name, "-Wl,--no-as-needed", target / main)


def _link(library: Path, *inputs: str | Path) -> None:
    _run("c++", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, *inputs)


def _run(program: str, *arguments: str | Path) -> str:
    if shutil.which(program) is None:
        raise RuntimeError(
            f"Loading torch_npu without CANN needs `{program}` to build stub libraries. "
            "Install a C++ compiler and binutils (Debian: apt-get install g++)."
        )
    done = subprocess.run([program, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout

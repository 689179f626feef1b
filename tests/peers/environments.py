"""Other projects' published wheels, each set in an environment of its own in `.cache/peers`.

An environment sees the development one behind it, so torch is not installed twice.
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache" / "peers"
# Each string is the arguments of one `pip install`. docs/frameworks.md has the same.
INSTALLS = {
    "mcore-bridge": ["mcore-bridge==1.8.0 modelscope==1.37.1 datasets megatron-core==0.21.0"],
    "ms-swift": [
        "ms-swift[megatron]==4.6.0 mcore-bridge==1.6.5 modelscope==1.37.1 megatron-core==0.19.2"
    ],
    "verl": [
        "verl==0.9.1 megatron-core==0.19.2 kernels<0.13 fastapi uvicorn megatron-energon"
        " nvidia-modelopt",
        "--no-deps megatron-bridge==0.6.2",
    ],
    # Its own requirements need CUDA, and a newer torch. These are the ones that it imports.
    "sglang": [
        "--no-deps sglang==1.0.1 torchvision==0.28.0 xgrammar==0.2.9 compressed-tensors==0.18.0"
        " soundfile==0.13.1 cffi",
        "transformers==5.19.0 tokenizers==0.23.2 anthropic apache-tvm-ffi==0.1.11 blake3 fastapi"
        " gguf IPython meteorjson msgspec openai==2.8.0 openai-harmony==0.0.4 partial_json_parser"
        " pybase64 python-multipart pyzmq requests setproctitle uvicorn uvloop tiktoken loguru"
        " distro dill jsonschema numba==0.65.1 scipy nvidia-ml-py python-dateutil",
    ],
}
KERNELS = Path(__file__).with_name("sgl_kernel.py")


def python_of(name):
    """The environment's interpreter. It is built once, and again when what it holds changes."""
    folder = CACHE / name
    python, stamp = folder / "bin" / "python", folder / "installed"
    sources = sorted(x for x in (ROOT / "compat").rglob("*.py") if "build" not in x.parts)
    sources = [KERNELS] if name == "sglang" else sources
    wanted = repr((INSTALLS[name], sys.prefix, [x.read_text() for x in sources]))
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not stamp.is_file() or stamp.read_text() != wanted:
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            site = sysconfig.get_path("purelib", vars={"base": folder})
            behind = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
            Path(site, "development.pth").write_text(behind)
            pin = f"torch=={torch.__version__.partition('+')[0]}"
            for arguments in INSTALLS[name]:
                assert (done := install(python, pin, *arguments.split())).returncode == 0, (
                    done.stderr
                )
            if name == "sglang":
                shutil.copy(KERNELS, site)
            else:
                assert (done := install_compat(python)).returncode == 0, done.stderr
            stamp.write_text(wanted)
    return python


def install(python, *arguments):
    command = [python, "-m", "pip", "install", "--no-compile", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def install_compat(python):
    """From a copy, since pip builds in the source's folder."""
    with tempfile.TemporaryDirectory() as scratch:
        return install(python, shutil.copytree(ROOT / "compat", Path(scratch, "compat")))

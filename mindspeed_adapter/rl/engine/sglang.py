"""From `--sglang-X` flags to SGLang's command line."""

import os
import re
import shutil
import socket
import subprocess
import sys
from argparse import Namespace

from packaging.version import Version

from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.features import all_flags

PREFIX = "--sglang-"
Options = dict[str, list[str]]  # Without their dashes.

# The launcher sets these, from the flag named.
MANAGED = {
    **dict.fromkeys(("model-path", "model", "load-format", "weight-version"), "--hf-checkpoint"),
    **dict.fromkeys(("tp-size", "tensor-parallel-size"), "--rollout-num-gpus-per-engine"),
    **dict.fromkeys(
        ("host", "port", "nnodes", "node-rank", "dist-init-addr", "base-gpu-id"), "Ray's placement"
    ),
    **dict.fromkeys(("api-key", "admin-api-key"), "a random key of each engine's"),
}
NO_ROUTER = "There is no router: the driver gives each prompt to an engine. Remove it."
LONG_NAMES = {"pipeline-parallel-size": "pp-size", "data-parallel-size": "dp-size"}
# What SGLang 1.0 wants in place of the options that it renamed, and the switches that it removed.
RENAMED = {
    "cuda-graph-bs": "cuda-graph-bs-decode",
    "cuda-graph-max-bs": "cuda-graph-max-bs-decode",
    "mamba-scheduler-strategy": "mamba-radix-cache-strategy",
    "nsa-prefill-backend": "dsa-prefill-backend",
    "nsa-decode-backend": "dsa-decode-backend",
}
REMOVED: dict[str, Options] = {
    "disable-cuda-graph": {"disable-decode-cuda-graph": [], "disable-prefill-cuda-graph": []},
    "enable-deepep-moe": {"moe-a2a-backend": ["deepep"]},
    "enable-flashinfer-allreduce-fusion": {"flashinfer-allreduce-fusion-backend": ["auto"]},
    "disable-fast-image-processor": {"image-processor-backend": ["pil"]},
    "disable-outlines-disk-cache": {},
    "show-time-cost": {},
    "triton-attention-reduce-in-fp32": {},
}
DEFAULTS: dict[str, Options] = {
    "npu": {"device": ["npu"], "attention-backend": ["ascend"]},
    "cuda": {},
    "cpu": {
        "device": ["cpu"],
        "attention-backend": ["torch_native"],
        "disable-overlap-schedule": [],
        "sleep-on-idle": [],  # Or it spins on a core that the trainers need.
        "max-total-tokens": ["16384"],  # Or its pool takes most of the machine's memory.
    },
}
SAMPLES = Version("0.5.23")  # The oldest that we read whose speculative decoding does, on an NPU.
RELEASE = "import importlib.metadata as m; print(m.version('sglang'))"
PARSE = """
import argparse
from sglang.srt.server_args import ServerArgs
parser = argparse.ArgumentParser("sglang", usage=argparse.SUPPRESS, allow_abbrev=False)
ServerArgs.add_cli_args(parser)
parser.parse_args()
"""


def split_options(words: list[str]) -> tuple[list[str], Options]:
    """The other words, and SGLang's options. Where one repeats, the last wins."""
    others: list[str] = []
    options: Options = {}
    taking, ours = others, {flag.name for flag in all_flags()}
    for word in words:
        name, equals, value = word.removeprefix(PREFIX).partition("=")
        if word.startswith(PREFIX) and PREFIX + name not in ours:
            taking = options[LONG_NAMES.get(name, name)] = [value] if equals else []
            continue
        taking = others if word.startswith("--") else taking
        taking.append(word)
    raise_problems(
        [f"{PREFIX}{n} comes from {MANAGED[n]}. Remove it." for n in options if n in MANAGED]
        + [f"{word}: {NO_ROUTER}" for word in words if re.match("--(sglang-)?router-", word)]
    )
    return others, options


def command_line(args: Namespace, release: str, platform: str) -> list[str]:
    """`release` is the installed SGLang's."""
    is_drafted = "speculative-algorithm" in args.sglang
    if platform == "npu" and is_drafted and Version(release) < SAMPLES:
        raise AdapterError(
            f"SGLang {release} may decode greedily on an NPU when it speculates, and then no "
            f"sample has an advantage. Install {SAMPLES} or newer, or drop {PREFIX}speculative-*."
        )
    switches = {
        "trust-remote-code": args.trust_remote_code,
        "enable-return-routed-experts": args.use_rollout_routing_replay,
        "enable-memory-saver": args.offload_rollout and platform != "cpu",
        "enable-draft-weights-cpu-backup": args.offload_rollout and is_drafted,
    }
    options = DEFAULTS[platform] | {name: [] for name in switches if switches[name]} | args.sglang
    options["tp-size"] = [str(tensor_parallel_size(args))]
    if Version(release).major:
        options = {RENAMED.get(name, name): values for name, values in options.items()}
        for name, values in options.items():
            if name.endswith("attention-backend") and values == ["nsa"]:
                options[name] = ["dsa"]
        for name in sorted(REMOVED.keys() & options.keys()):
            del options[name]
            options = REMOVED[name] | options
        if options.pop("enable-dp-attention", None) is not None:
            if "attn-dp-size" in options:
                raise AdapterError(f"{PREFIX}attn-dp-size replaces {PREFIX}enable-dp-attention.")
            options["attn-dp-size"] = options.pop("dp-size", ["1"])
    return [word for name, values in options.items() for word in (f"--{name}", *values)]


def tensor_parallel_size(args: Namespace) -> int:
    """Stages and whole replicas share out an engine's devices. Attention's groups lie within TP."""
    size = args.rollout_num_gpus_per_engine
    for name in ("pp-size", *["dp-size"] * ("enable-dp-attention" not in args.sglang)):
        given = "".join(args.sglang.get(name, "1"))
        if not given.isdecimal() or not int(given) or size % int(given):
            raise AdapterError(f"{PREFIX}{name} {given} must divide --rollout-num-gpus-per-engine.")
        size //= int(given)
    return size


def checked(args: Namespace, platform: str) -> tuple[str, list[str]]:
    """On an engine's host: its Python, and options that the SGLang of that Python accepts."""
    given, host = args.sglang_python or sys.executable, socket.gethostname()
    if not (python := shutil.which(given)):
        raise AdapterError(f"--sglang-python {given} is not a program on {host}.")

    def run(*words: str) -> subprocess.CompletedProcess:
        return subprocess.run([python, "-c", *words], capture_output=True, text=True)

    if (found := run(RELEASE)).returncode:
        raise AdapterError(
            f"{python} on {host} has no SGLang. Name the Python that has with --sglang-python, "
            "or pass --rollout-engine embedded."
        )
    release = found.stdout.split()[-1]
    words = command_line(args, release, platform)
    if (parsed := run(PARSE, "--model-path", "none", *words)).returncode:
        cause = parsed.stderr.strip().rpartition("\n")[2].removeprefix("sglang: error: ")
        if parsed.returncode != 2:
            raise AdapterError(
                f"SGLang {release} cannot be imported by {python} on {host}: {cause}"
            )
        raise AdapterError(
            f"SGLang {release} refuses its flags: {re.sub(r'(?<![\w-])--', PREFIX, cause)}. "
            f"`{python} -m sglang.launch_server --help` lists them."
        )
    return python, words


def environment(args: Namespace, platform: str, address: str) -> dict[str, str]:
    # Without an address it looks for one by a route to the outside.
    environ = {"SGLANG_HOST_IP": address} | dict(os.environ)
    if platform == "cpu":
        environ["SGLANG_USE_CPU_ENGINE"] = "1"
    for name in environ if args.offload_rollout else ():
        if name.endswith("_ALLOC_CONF"):  # Its memory saver refuses expandable segments.
            environ[name] = re.sub(r"(expandable_segments: *)True", r"\1False", environ[name])
    return environ

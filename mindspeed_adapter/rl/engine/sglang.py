"""From `--sglang-X` flags to SGLang's command line."""

from packaging.version import Version

from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.rl.engine.client import KEY_VARIABLE

PREFIX = "--sglang-"
# SGLang reads its admin key from the environment, and the key of its other routes only as a flag.
LAUNCHER = (
    f"import os, runpy, sys; sys.argv += ['--api-key', os.environ['{KEY_VARIABLE}']]; "
    "runpy.run_module('sglang.launch_server', run_name='__main__', alter_sys=True)"
)
Options = dict[str, list[str]]  # Without their dashes.

# The launcher sets these, from the flag named.
MANAGED = {
    **dict.fromkeys(("model-path", "model", "weight-version"), "--hf-checkpoint"),
    **dict.fromkeys(("tp-size", "tensor-parallel-size"), "--rollout-num-gpus-per-engine"),
    **dict.fromkeys(
        ("host", "port", "nnodes", "node-rank", "dist-init-addr", "base-gpu-id"), "Ray's placement"
    ),
    **dict.fromkeys(("api-key", "admin-api-key"), "a random key of each engine's"),
}
# What SGLang 1.0 wants in place of the switches that it removed.
REMOVED: dict[str, Options] = {
    "disable-cuda-graph": {"disable-decode-cuda-graph": [], "disable-prefill-cuda-graph": []},
    "enable-flashinfer-allreduce-fusion": {"flashinfer-allreduce-fusion-backend": ["auto"]},
    "disable-fast-image-processor": {"image-processor-backend": ["pil"]},
    "disable-outlines-disk-cache": {},
    "show-time-cost": {},
    "triton-attention-reduce-in-fp32": {},
}
ON_NPU: Options = {"device": ["npu"], "attention-backend": ["ascend"]}
SAMPLES = Version("0.5.23")  # The oldest that we read whose speculative decoding does, on an NPU.


def split_options(words: list[str]) -> tuple[list[str], Options]:
    """The other words, and SGLang's options. Where one repeats, the last wins."""
    others: list[str] = []
    options: Options = {}
    taking = others
    for word in words:
        name, equals, value = word.removeprefix(PREFIX).partition("=")
        if word.startswith(PREFIX) and not name.startswith("update-weight-delta-"):
            taking = options[name] = [value] if equals else []
            continue
        taking = others if word.startswith("--") else taking
        taking.append(word)
    raise_problems(
        [f"{PREFIX}{n} comes from {MANAGED[n]}. Remove it." for n in options if n in MANAGED]
    )
    return others, options


def command_line(options: Options, release: str, platform: str) -> list[str]:
    """`release` is the installed SGLang's."""
    options = (ON_NPU if platform == "npu" else {}) | options
    if platform == "npu" and "speculative-algorithm" in options and Version(release) < SAMPLES:
        raise AdapterError(
            f"SGLang {release} may decode greedily on an NPU when it speculates, and then no "
            f"sample has an advantage. Install {SAMPLES} or newer, or drop {PREFIX}speculative-*."
        )
    if Version(release).major:
        for name in REMOVED.keys() & options.keys():
            del options[name]
            options = REMOVED[name] | options
        if options.pop("enable-dp-attention", None) is not None:
            if "attn-dp-size" in options:
                raise AdapterError(f"{PREFIX}attn-dp-size replaces {PREFIX}enable-dp-attention.")
            sizes = [options.pop(name, None) for name in ("dp-size", "data-parallel-size")]
            options["attn-dp-size"] = sizes[0] or sizes[1] or ["1"]
    return [word for name, values in options.items() for word in (f"--{name}", *values)]

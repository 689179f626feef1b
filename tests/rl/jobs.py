"""Running `train_rl` on real Ray, with an engine that shows what it holds."""

import os

import torch
from safetensors.torch import load_file

from tests.support.python import write_files
from tests.support.ranks import run_ranks
from tests.support.training import run_launcher

# It takes SGLang's command line, and runs the embedded engine on the first node.
STAND_IN = """
    import argparse, json, os, sys, time
    from pathlib import Path

    seen = Path(__file__).parents[1] / "seen"
    parser = argparse.ArgumentParser()
    for name in ("--model-path", "--host", "--port", "--weight-version", "--node-rank"):
        parser.add_argument(name)
    known = vars(parser.parse_known_args()[0])
    *words, flag, key = sys.argv[1:]
    assert (flag, key) == ("--api-key", os.environ["SGLANG_ADMIN_API_KEY"])
    assert len(key) == 64 and key not in Path("/proc/self/cmdline").read_text()
    given = [*words, os.environ.get("SGLANG_EXPORTED")]
    (seen / f"{os.getpid()}.json").write_text(json.dumps(given))
    if known.pop("node_rank") != "0":
        time.sleep(3600)

    from mindspeed_adapter.rl.engine import embedded

    load = embedded.load_model

    def load_and_show(folder):
        model = load(folder)
        model.save_pretrained(seen / f"{time.time_ns()}")
        return model

    embedded.load_model = load_and_show
    embedded.main([w for name, x in known.items() for w in ("--" + name.replace("_", "-"), x)])
"""


def stand_in_for_sglang(folder):
    """Returns the variables that install it. What it loads appears in `folder / "seen"`."""
    metadata = "Metadata-Version: 2.1\nName: sglang\nVersion: 1.0.1\n"
    files = {"sglang/launch_server.py": STAND_IN, "sglang-1.0.1.dist-info/METADATA": metadata}
    write_files(folder, files | {"sglang/__init__.py": ""})
    (folder / "seen").mkdir()
    return {"PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"}


def loads(folder):
    """The weights that the stand-in had in memory after each load."""
    saved = sorted(path for path in (folder / "seen").iterdir() if path.is_dir())
    return [load_file(path / "model.safetensors") for path in saved]


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    for name, x in ours.items():
        # transformers widens the router to fp32, which keeps every bit.
        assert torch.equal(*(each.float().view(torch.int32) for each in (x, theirs[name]))), name


def _drive(flags, prepare):
    if prepare:
        prepare()
    run_launcher(flags, "mindspeed_adapter.rl.loop:main")


def train_rl(flags, prepare=None):
    """Returns the log. `prepare` runs first, in the driver."""
    return run_ranks(1, _drive, flags, prepare).log

"""Running the scripts in examples/ at their small sizes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest

from tests.support.ranks import free_port, kill_tree, run_ranks
from tests.support.training import ROOT, run_launcher, words

# In place of `torchrun` and `python`.
PRINTER = f"""#!{sys.executable} -IS
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]), file=sys.stderr)
"""
MAINS = {
    "mindspeed_adapter.pretrain_gpt": "mindspeed_adapter.training.gpt:main",
    "mindspeed_adapter.pretrain_mamba": "mindspeed_adapter.training.gpt:pretrain_mamba",
    "mindspeed_adapter.posttrain_gpt": "mindspeed_adapter.training.gpt:posttrain",
}


class Launch(NamedTuple):
    ranks: int | None  # Of torchrun's one node.
    flags: list[str]
    exported: dict[str, str]
    main: str | None = None  # What its launcher runs.


def launches(name, variables, *flags):
    """What a script would launch, in order."""
    with tempfile.TemporaryDirectory() as folder:
        for program in ("torchrun", "python"):
            Path(folder, program).write_text(PRINTER)
            Path(folder, program).chmod(0o755)
        environ = {key: str(value) for key, value in variables.items()}
        environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        command = [ROOT / "examples" / name, *words(*flags)]
        done = subprocess.run(command, env=environ, capture_output=True, text=True, check=True)
    found = []
    for given, seen in map(json.loads, done.stderr.splitlines()):
        exported = {key: seen[key] for key in seen.keys() - environ.keys() - {"PWD", "_"}}
        if "-m" in given:
            ranks, module = int(given[given.index("--nproc-per-node") + 1]), given.index("-m") + 1
            found.append(Launch(ranks, given[module + 1 :], exported, MAINS[given[module]]))
        else:
            found.append(Launch(None, given[1:], exported))
    return found


def run_recipe(name, variables, *flags):
    """Returns the log of a script that succeeded."""
    environ = os.environ | {key: str(value) for key, value in variables.items()}
    environ |= {"MASTER_PORT": str(free_port()), "SMALL": "1"}
    environ["PATH"] = f"{Path(sys.executable).parent}:{environ['PATH']}"
    command = [ROOT / "examples" / name, *words(*flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=environ, **pipes) as script:
        try:
            log, _ = script.communicate()
        finally:
            if script.poll() is None:
                kill_tree(script.pid)
    assert script.returncode == 0, log[-6000:]
    return log


def run_forked(name, variables, *flags):
    """The same launches on forked ranks. Under torchrun, imports are most of a small job's time."""
    logs = []
    for number, launch in enumerate(launches(name, variables | {"SMALL": 1}, *flags), 1):
        with mock.patch.dict(os.environ, launch.exported):
            outcome = run_ranks(launch.ranks, run_launcher, launch.flags, launch.main)
        logs.append(f"Run {number}: \n{outcome.log}")
    return "".join(logs)


# torchrun starts its processes in one way on every release.
each_runner = pytest.mark.parametrize(
    "run",
    [
        pytest.param(run_forked, marks=pytest.mark.recipe, id="forked"),
        pytest.param(run_recipe, marks=[pytest.mark.slow, pytest.mark.across], id="torchrun"),
    ],
)

"""Running the scripts in examples/ at their small sizes."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.ranks import free_port, kill_tree
from tests.support.training import ROOT, words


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

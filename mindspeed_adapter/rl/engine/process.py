"""An engine's processes on one node. They end together, and never outlive their host."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from mindspeed_adapter.rl.engine.client import KEY_VARIABLE

# It runs under the engine's Python, which need not have the adapter. Standard input closes when
# the host dies. SGLang takes the key of its ordinary routes only as a flag.
LAUNCHER = f"""
import os, runpy, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, 9)), daemon=True).start()
sys.argv += ["--api-key", os.environ["{KEY_VARIABLE}"]]
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


class Process:
    def __init__(self, python: str, words: list[str], environ: dict[str, str], log: Path) -> None:
        """`words` are a module and its flags."""
        self.log = log
        # SGLang builds some kernels with the tools that are installed beside its Python.
        path = os.pathsep.join((os.path.dirname(python), environ.get("PATH", "")))
        with log.open("ab") as output:
            self.main = subprocess.Popen(
                [python, "-u", "-c", LAUNCHER, *words],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environ | {"PATH": path},
                start_new_session=True,
            )

    def failure(self) -> str | None:
        """How it ended, if it has."""
        if (status := self.main.poll()) is None:
            return None
        end = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
        return f"exited with status {status}. {self.log} ends:\n{end}"

    def end(self) -> None:
        """Its workers may be alive though it is not, and hold the devices until they are gone."""
        family = []
        for each in psutil.process_iter():
            with suppress(OSError):
                family += [each] * (os.getpgid(each.pid) == self.main.pid)
        with suppress(ProcessLookupError):
            os.killpg(self.main.pid, signal.SIGKILL)
        self.main.communicate()
        psutil.wait_procs(family, timeout=30)

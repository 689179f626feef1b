"""pip would write over the files of a real MindSpeed or Transformer Engine, so look first."""

import runpy
import site
import sysconfig
from pathlib import Path

from setuptools import setup

# pip hides the environment's packages from a build, but not where they are.
folders = [
    sysconfig.get_path("purelib"),
    *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE),
]
guard = runpy.run_path(str(Path(__file__).with_name("mindspeed_adapter_compat.py")))
for name in ("mindspeed", "transformer_engine"):
    if problem := guard["shadowing"](name, folders):
        raise SystemExit(problem)

setup()

"""What the adapter changes in Megatron: one feature a file, with its flags, checks and patches.

These files load with `import mindspeed_adapter`, so they import torch and Megatron only inside
functions.
"""

import importlib
import os
import pkgutil

from mindspeed_adapter import platforms
from mindspeed_adapter.features import FEATURES
from mindspeed_adapter.patches import order, releases
from mindspeed_adapter.patching.registry import declare, wait_for

STOCK_VARIABLE = "MINDSPEED_ADAPTER_STOCK"


def install() -> None:
    """Declare every patch. Each is applied when its module is imported, or now if it has been."""
    if os.environ.get(platforms.VARIABLE, "").strip().lower() in ("cpu", "cuda"):
        # Otherwise `import torch` loads an installed torch_npu, which fails without CANN.
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    # `import torch_npu` imports torch, and the platform cannot start until both are whole.
    wait_for("torch_npu")
    if FEATURES:
        return
    versions = [releases.module_of(version) for version in releases.SUPPORTED]
    found = [each for module in versions for each in (module.platform, module.feature)]
    for folder in order.FOLDERS:
        names = sorted(each.name for each in pkgutil.iter_modules([f"{__path__[0]}/{folder}"]))
        found += [importlib.import_module(f"{__name__}.{folder}.{x}").feature for x in names]
    FEATURES.extend(x for x in found if x.is_stock or os.environ.get(STOCK_VARIABLE) != "1")
    for feature in FEATURES:
        feature.patches = releases.follow_moves(feature.patches)
    for patch in sorted((x for feature in FEATURES for x in feature.patches), key=order.depth):
        declare(patch)

"""Train unmodified Megatron-LM on Ascend NPUs. Importing this package installs the patches."""

__version__ = "0.1.0"

from mindspeed_adapter.patches import install as _install

_install()

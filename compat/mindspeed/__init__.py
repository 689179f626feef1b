"""The names that frameworks import from MindSpeed."""

import sys

from mindspeed_adapter_compat import shadowing

# Not an ImportError: frameworks take that to mean that the package is absent, and go on.
if _problem := shadowing(__name__, sys.path):
    raise RuntimeError(_problem)

"""Finding and calling the functions that flags name."""

import inspect
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mindspeed_adapter.errors import AdapterError

SLIMES_FILTERS = r"^slime\.rollout\.filter_hub\.dynamic_sampling_filters\."


def load(flag: str, path: str, *parameters: str) -> Callable:
    if os.getcwd() not in sys.path:  # `python -m` puts it there, and a script does not.
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(re.sub(SLIMES_FILTERS, f"{__package__}.sample.", path))
        inspect.signature(function).bind(*parameters)
    except Exception as error:  # The user's module may raise anything.
        is_slimes = getattr(error, "name", None) == "slime"
        raise AdapterError(
            f"{flag} {path} must name a function({', '.join(parameters)}) that can be imported: "
            f"{error!r}.{' Import from mindspeed_adapter.rl.rollout instead.' * is_slimes}"
        ) from error
    return function


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except AdapterError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if error.__cause__ else f", in line {last.lineno} of {last.filename}"
        raise AdapterError(f"The function {name} failed: {error!r}{where}.") from error

"""What a launcher prints unless it is `--verbose`."""

import logging
import re
import sys
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import drop_records
from mindspeed_adapter.patching.swap import swapped

# Each asks for more of Megatron's lines.
VERBOSE = ("--verbose", "--help", "--logging-level", "--timing-log-level", "--log-memory-interval")
SHOWN = re.compile(
    r"^mindspeed_adapter|\] iteration +\d+/|loss at .*\||successfully (saved|loaded) checkpoint"
    r"|[Ee]xiting |WARNING(?!: one_logger)|ERROR|could not find|[Uu]nable to load"
)


class _Brief:
    """`print` writes a message and then its line's end."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.is_shown = stream, False
        self.dropped: deque[str] = deque(maxlen=40)

    def write(self, text: str) -> int:
        self.is_shown = self.is_shown if text == "\n" else bool(SHOWN.search(text))
        self.stream.write(text) if self.is_shown else self.dropped.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def brief() -> Iterator[None]:
    if any(word.partition("=")[0] in VERBOSE for word in sys.argv[1:]):
        yield
        return
    logging.disable(logging.INFO)
    drop_records("megatron.core.models.gpt.gpt_model", "GPTModel IS DEPRECATED")
    for start in ("RerunStateMachine initialized", "Result validation enabled"):
        drop_records("megatron.core.rerun_state_machine", start)
    for kind in (DeprecationWarning, FutureWarning):  # They are for whoever calls Megatron.
        warnings.simplefilter("ignore", kind)
    stream = _Brief(sys.stdout)
    try:
        with swapped(sys, stdout=stream):
            yield
    except (SystemExit, Exception) as error:
        is_asked = isinstance(error, SystemExit) and error.code in (0, 2)  # argparse's is 2.
        if not (is_asked or isinstance(error, AdapterError)):  # Megatron's last lines may say why.
            sys.stdout.writelines(stream.dropped)
        raise

"""What preparation prints while it works."""

import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

from mindspeed_adapter.data.files import InputFile
from mindspeed_adapter.messages import logger


def progress_bar(files: Iterable[InputFile]) -> tqdm:
    """It counts the bytes that have been read."""
    return tqdm(
        total=sum(file.path.stat().st_size for file in files),
        desc="preprocess",
        unit="B",
        unit_scale=True,
        mininterval=0.1 if sys.stderr.isatty() else 10,  # A log file keeps every redraw.
    )


def logged[T](rows: Iterable[T], interval: int | None) -> Iterator[T]:
    for count, row in enumerate(rows, start=1):
        yield row
        if interval and count % interval == 0:
            logger.warning(f"read {count:,} rows")

"""Indexed datasets that appear whole or not at all."""

import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.disk import publish
from mindspeed_adapter.errors import AdapterError


@contextmanager
def atomic_builders(prefixes: Sequence[str], dtype: type) -> Iterator[list[Any]]:
    """Yield an `IndexedDatasetBuilder` for each prefix; publish them if the block succeeds."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    folder = Path(prefixes[0]).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # Beside the output, since a rename is atomic only within one file system.
            staging = Path(
                stack.enter_context(tempfile.TemporaryDirectory("", ".partial-", folder))
            )
            builders = []
            names = [staging / Path(prefix).name for prefix in prefixes]
            for name in names:
                builder: Any = IndexedDatasetBuilder(f"{name}.bin", dtype)
                stack.callback(builder.data_file.close)
                # These grow with the corpus: 12 bytes a document, against 80 as lists.
                builder.sequence_lengths, builder.document_indices = array("i"), array("q", [0])
                builders.append(builder)
            yield builders
            for name, builder in zip(names, builders, strict=True):
                builder.finalize(f"{name}.idx")
            paths = [Path(f"{name}{end}") for end in (".bin", ".idx") for name in names]
            for path in (folder / each.name for each in paths):
                if path.is_dir():
                    raise IsADirectoryError(f"{path} is a folder")
            publish(paths, folder)
    except OSError as error:
        raise AdapterError(f"cannot write the dataset in {folder}: {error}") from error

"""Indexed datasets that appear whole or not at all."""

import shutil
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mindspeed_adapter.data.disk import sync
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
            for number in range(len(prefixes)):
                builder: Any = IndexedDatasetBuilder(f"{staging}/{number}.bin", dtype)
                stack.callback(builder.data_file.close)
                # These grow with the corpus: 12 bytes a document, against 80 as lists.
                builder.sequence_lengths, builder.document_indices = array("i"), array("q", [0])
                builders.append(builder)
            yield builders
            for number, builder in enumerate(builders):
                builder.finalize(f"{staging}/{number}.idx")
            _publish(staging, prefixes)
    except OSError as error:
        raise AdapterError(f"cannot write the dataset in {folder}: {error}") from error


def _publish(staging: Path, prefixes: Sequence[str]) -> None:
    new = [
        (staging / f"{number}{extension}", Path(prefix + extension))
        for extension in (".bin", ".idx")
        for number, prefix in enumerate(prefixes)
    ]
    for source, target in new:
        if target.is_dir():
            raise IsADirectoryError(f"{target} is a folder")
        sync(source)
    for prefix in prefixes:
        # Megatron keys its sample indices by path, not content, and would use them again.
        shutil.rmtree(Path(prefix, "cache", "GPTDataset_indices"), ignore_errors=True)

    # Two files cannot be renamed at once. The old index leaves first and the new one arrives
    # last, so that no index ever stands beside another run's tokens.
    old = [(target, Path(f"{source}.old")) for source, target in new[::-1] if target.exists()]
    with ExitStack() as undo:
        for source, target in old + new:
            undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.replace(source)

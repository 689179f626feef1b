"""Megatron's indexed datasets: whether their files are whole, and their cached indices current."""

import hashlib
import json
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy
from megatron.core.datasets.indexed_dataset import DType

from mindspeed_adapter.errors import AdapterError

HEADER = struct.Struct("<9sQBQQ")  # A mark, the version, the dtype, sequences and documents.
SAMPLED = 1 << 20  # Sequences at each end whose lengths are hashed.


def damage(prefix: str) -> str | None:
    """What is wrong with the sizes of `prefix`.idx and .bin."""
    remedy = "Copy it again, or prepare the data again."
    with open(f"{prefix}.idx", "rb") as index:
        mark, _, code, count, documents = HEADER.unpack(index.read(HEADER.size).ljust(HEADER.size))
        size = HEADER.size + 12 * count + 8 * documents
        is_known = mark == b"MMIDIDX\0\0" and code in {kind.value for kind in DType}
        if not is_known or os.path.getsize(index.name) < size:
            return f"The data file {prefix}.idx is truncated or damaged. {remedy}"
        if not count:
            return f"The data file {prefix}.idx holds no sequence. {remedy}"
        index.seek(HEADER.size + 4 * (count - 1))
        length = int.from_bytes(index.read(4), "little")
        index.seek(HEADER.size + 4 * count + 8 * (count - 1))
        end = int.from_bytes(index.read(8), "little") + length * DType.size(code)
    if (found := os.path.getsize(f"{prefix}.bin")) != end:
        return f"The data file {prefix}.bin has {found} bytes, and its index says {end}. {remedy}"
    return None


def key_by_content(dataset: Any) -> None:
    """Megatron names a `GPTDataset`'s cached indices after its path, whatever that now holds."""
    if dataset.config.mock:
        return
    index = dataset.dataset.index
    lengths = index.sequence_lengths
    ends = [zlib.crc32(x) for x in (lengths[:SAMPLED], lengths[-SAMPLED:])]
    dataset.unique_identifiers["lengths"] = [len(lengths), int(index.sequence_pointers[-1]), *ends]
    text = json.dumps(dataset.unique_identifiers, indent=4, default=lambda x: x.unique_identifiers)
    dataset.unique_description = text
    dataset.unique_description_hash = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def load_cached(path: str, load: Callable = numpy.load, **options: Any) -> Any:
    """Megatron would let a cached index be a pickle, and so run it."""
    try:
        return load(path, **options | {"allow_pickle": False})
    except (ValueError, EOFError) as error:
        raise AdapterError(
            f"The cached index {path} is truncated or damaged. Delete it, and it is built again."
        ) from error

"""Which files an input path stands for, and the format of each."""

import glob
from pathlib import Path
from typing import NamedTuple

from mindspeed_adapter.errors import AdapterError

FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
}


class InputFile(NamedTuple):
    path: Path
    format: str


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def find_files(source: str, format: str | None = None) -> tuple[list[InputFile], list[Path]]:
    """Expand a file, folder or pattern, in name order: the files to read and those left out.

    `format` overrides the extensions. Hidden files and folders are in neither list.
    """
    if Path(source).is_file():
        paths = [Path(source)]
    else:
        pattern = f"{glob.escape(source)}/**" if Path(source).is_dir() else source
        paths = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))
    if not paths:
        raise AdapterError(
            f"no file found at {source}. Name a regular file, a folder of files or a pattern."
        )

    files, left_out = [], []
    for path in paths:
        extension = (path.with_suffix("") if is_gzip(path) else path).suffix.lower()
        if kind := format or FORMATS.get(extension):
            files.append(InputFile(path, kind))
        else:
            left_out.append(path)
    if not files:
        raise AdapterError(
            f"cannot tell the format of {left_out[0]} from its name. Known extensions are "
            f"{', '.join(FORMATS)}; for another, pass --input-format."
        )
    return files, left_out

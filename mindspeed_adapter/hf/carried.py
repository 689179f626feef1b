"""A model's parts that are not trained, such as its vision tower, on their way to an export."""

from contextlib import suppress
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.files import copy
from mindspeed_adapter.hf.source import Source

FILE = "carried.safetensors"
PROCESSORS = "*processor_config.json"


def keep(source: Source, folder: Path) -> None:
    """In an imported checkpoint, for when the source is gone."""
    if tensors := _read(source):
        save_file(tensors, folder / FILE)
        copy(source.folder, folder, PROCESSORS)


def find(homes: list[str], config: dict) -> tuple[Path, dict[str, Tensor]]:
    """From the first of the folders or Hub models that has them. `config` is the source's."""
    for home in homes:
        if Path(home, FILE).is_file():
            return Path(home), load_file(Path(home, FILE))
        with suppress(AdapterError):
            if (source := Source(home)).config.get("vision_config") == config.get("vision_config"):
                source.download()
                source.index()
                if tensors := _read(source):
                    return source.folder, tensors
    raise AdapterError(
        f"The model's vision weights are in no checkpoint, and not in {' or '.join(homes)}. Name "
        "the model that it came from with --hf-model."
    )


def _read(source: Source) -> dict[str, Tensor]:
    def whole(name: str) -> Tensor:
        bounds = tuple(slice(0, size) for size in source.shapes[name])
        return source.read(name, bounds).to(source.dtype(name), copy=True)

    return {name: whole(name) for name in source.carried()}

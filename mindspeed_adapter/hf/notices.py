"""Where a run or an import departs from the Hugging Face model. None of it may pass in silence."""

from argparse import Namespace
from collections.abc import Iterator

from mindspeed_adapter.hf.files import own_code
from mindspeed_adapter.hf.source import Source


def notices(source: Source, args: Namespace) -> Iterator[str]:
    """`source` has been opened for a model of `args`."""
    if code := own_code(source.config):
        theirs = source.family.architecture
        like = f" The model computes as transformers' {theirs} does."
        yield f"{code} in auto_map is not run.{like * (source.family.assumed is None)}"
    if dropped := [name for name in source.shapes if name.startswith(source.family.dropped)]:
        yield f"{len(dropped)} tensors of multi-token prediction are dropped, such as {dropped[0]}."
    if source.quantized:
        yield f"{len(source.quantized)} quantized tensors are widened, and are exported that way."
    held = source.prediction_layers
    used = getattr(args, "mtp_num_layers", None) or 0
    if held > used and not getattr(args, "rollout_batch_size", None):  # Engines keep them.
        yield (
            f"{held - used} multi-token prediction layer(s) of {source.name} are dropped. "
            f"--mtp-num-layers {held} keeps them."
        )
    if used and source.origin()["has_copies"]:
        yield (
            "multi-token prediction shares the model's embedding and output layer, so the copies "
            "in its own layers are not read."
        )
    yield from source.family.notices(source.config, args)

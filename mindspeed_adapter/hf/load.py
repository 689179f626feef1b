"""Each rank reads its own slices of a Hugging Face model, straight into its parameters."""

from argparse import Namespace
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import checkpoint_exists
from torch import Tensor

from mindspeed_adapter.checkpoints.folder import is_same
from mindspeed_adapter.checkpoints.locate import locate
from mindspeed_adapter.checkpoints.names import is_extra_state
from mindspeed_adapter.checkpoints.ranks import gather, raise_on_all_ranks
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.notices import notices
from mindspeed_adapter.hf.source import Source, report
from mindspeed_adapter.messages import log_rank_0
from mindspeed_adapter.models.describe import describe


def has_checkpoint(args: Namespace, context: Any) -> bool:
    """Whether Megatron has something to load from `--load`. A collective."""
    is_local = args.non_persistent_ckpt_type == "local"
    if is_local and context["local_checkpoint_manager"].find_latest() != -1:
        return True
    return checkpoint_exists(args.load) if args.enable_msc else bool(locate(args, args.load))


def drop_finetune(args: Namespace) -> None:
    """It would take a run that resumes back to step 0, to save over its own checkpoints."""
    if args.finetune and is_same(args.load, args.save):
        log_rank_0(f"--finetune applied to the first launch. This one resumes from {args.load}.")
        args.finetune = False


def load_weights(chunks: list, args: Namespace) -> None:
    """Load `args.hf_model` into this rank's model chunks. An error on any rank raises on all."""
    with raise_on_all_ranks():
        source = Source(args.hf_model)
        loader = _Loader(source, describe(vars(args)))
        for chunk in unwrap_model(chunks):
            loader.load(chunk)
    # Each rank holds a part of the model, so only together can they tell that a tensor was left.
    loaded = set().union(*gather(loader.loaded))
    report(
        [
            f"The model has no {weight.name} to take {', '.join(weight.parts)}. Check --spec."
            for weight in loader.weights.values()
            if weight.name not in loaded
        ]
    )
    log_rank_0(f"loaded the weights of {args.hf_model}.")
    for text in notices(source, args):
        log_rank_0(text)


class _Loader:
    def __init__(self, source: Source, settings: Namespace) -> None:
        self.source = source
        pieces = (piece for weight in source.open(settings) for piece in weight.pieces())
        self.weights = {(piece.key, piece.index): piece for piece in pieces}
        self.loaded: set[str] = set()

    @torch.no_grad()
    def load(self, model: Any) -> None:
        # Megatron says, for any layout, which shard of which full tensor this rank holds.
        state = {}
        for name, entry in model.sharded_state_dict().items():
            if isinstance(entry, ShardedTensorFactory):
                state[name] = entry.merge_fn(dict_list_map_outplace(self.fill, entry.build()))
            elif isinstance(entry, ShardedTensor):
                state[name] = self.fill(entry)
        missing = model.load_state_dict(state, strict=False).missing_keys
        report([f"Nothing was loaded into {name}." for name in missing if not is_extra_state(name)])

    def fill(self, shard: Any) -> Tensor:
        stacked = shard.prepend_axis_num
        weight = self.weights.get((shard.key, tuple(shard.global_offset[:stacked])))
        remedy = "Remove the flag or the --spec that changes the model."
        if weight is None:
            raise AdapterError(f"{self.source.name} has no tensor for {shard.key}. {remedy}")
        if not weight.fits(shape := tuple(shard.global_shape[stacked:])):
            raise AdapterError(
                f"The model's {weight.name} has the shape {list(shape)}, and "
                f"{', '.join(weight.parts)} gives {list(weight.shape)}. {remedy}"
            )
        weight.fill(shard.data, tuple(shard.global_offset[stacked:]), self.source.read)
        self.loaded.add(weight.name)
        return shard.data

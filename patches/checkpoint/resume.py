"""Any accepted job saves at any step, and goes on from there."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter import features
from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.patching.swap import swapped

feature = Feature("resume")
RATES = "It finds a saved parameter group by its learning rates, and so takes no new ones."
BY_RATES = "Megatron matches groups without their rates."

feature.flag("--iterations-to-skip", "Such a step is logged as skipped, and may save and evaluate.")
feature.flag(
    "--moe-use-upcycling",
    "A dense checkpoint starts the experts, as under `--finetune`. One with experts is resumed.",
)
feature.flag("--verify-integrity", "Megatron's manifest. Tensors' checksums are verified anyway.")


@feature.translate
def take_over_steps(args: Namespace) -> None:
    vars(args).setdefault("skipped_iterations", args.iterations_to_skip)
    vars(args).setdefault("upcycles", args.moe_use_upcycling)
    args.iterations_to_skip, args.moe_use_upcycling = [], False
    if args.skip_train and not (args.train_iters or args.train_samples):
        args.train_iters = 1  # Megatron sizes a training set all the same.


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    from mindspeed_adapter.checkpoints.earlier_runs import check_save_folder

    if not features.dry_run:
        yield from check_save_folder(args)
    if args.optimizer == "sgd" and args.use_distributed_optimizer:
        yield "--use-distributed-optimizer cannot store SGD's state. Remove it, or use Adam."
    has_source = args.load or args.pretrained_checkpoint
    if args.upcycles and not (has_source and args.num_experts and args.moe_layer_freq == 1):
        yield "--moe-use-upcycling needs a dense checkpoint to load, and experts in every layer."
    is_read_by_others = args.enable_msc or args.non_persistent_ckpt_type == "local"
    if is_read_by_others and has_source and not args.trust_remote_code:
        yield (
            "With --enable-msc or a local checkpoint, other libraries unpickle the files, which "
            "can run code. If they are your own, pass --trust-remote-code."
        )


@feature.wrap(
    "megatron.training.training:train_step",
    "Its loop neither saves nor evaluates at a step that it skips, not even the last.",
    retire="A skipped step goes through the rest of the loop.",
)
def skip_listed_step(original: Callable, optimizer: Any, iteration: int | None) -> Any:
    def read_past(data_iterator: Any, num_microbatches: int, **_: Any) -> list[dict]:
        for each in data_iterator if isinstance(data_iterator, list) else [data_iterator]:
            for _sample in range(num_microbatches if each is not None else 0):
                next(each)
        return [{}]

    if iteration is None or iteration + 1 not in (script_flag("skipped_iterations") or ()):
        return original()
    with swapped(optimizer, step=lambda: (False, None, None)):
        return original(forward_backward_func=read_past)


@feature.wrap(
    "megatron.training.checkpointing:load_checkpoint",
    "Its own upcycling builds experts for the dense model too, and fails.",
    retire="Megatron's upcycling works with its model builders.",
)
def upcycle(original: Callable, ddp_model: Any, optimizer: Any) -> Any:
    from megatron.training import get_args

    from mindspeed_adapter.checkpoints.upcycling import load_upcycled

    if not script_flag("upcycles"):
        return original()
    return load_upcycled(original, ddp_model, optimizer, get_args())


@feature.wrap(
    "megatron.core.optimizer.optimizer:MegatronOptimizer._filter_and_reorder_param_groups",
    RATES,
    retire=BY_RATES,
)
def match_rates(original: Callable, current_groups: list, state_dict_groups: list) -> Any:
    from mindspeed_adapter.checkpoints.resume import agree_on_rates

    agree_on_rates(current_groups, state_dict_groups)
    return original()


@feature.wrap(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.load_state_dict",
    RATES,
    retire=BY_RATES,
)
def match_distributed_rates(original: Callable, self: Any, state_dict: dict) -> Any:
    from mindspeed_adapter.checkpoints.resume import agree_on_rates

    if "optimizer" in state_dict:
        agree_on_rates(self.optimizer.param_groups, state_dict["optimizer"]["param_groups"])
    return original()


@feature.wrap(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.sharded_param_state_dp_reshardable",
    "Where a rank's share of a bucket is all padding, it cannot save, or else cannot load.",
    retire="Megatron keeps an empty share's place.",
)
def save_empty_shares(original: Callable, self: Any) -> Any:
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

    class Empty(list):
        def __bool__(self) -> bool:
            return True

    state = self.get_parameter_state_dp_reshardable()
    buffers = [(state[index], kind) for index, (kind,) in enumerate(self.gbuf_ranges)]
    for buffer, kind in buffers:
        buffer[kind] = [bucket or Empty() for bucket in buffer[kind]]
    with swapped(self, get_parameter_state_dp_reshardable=lambda: state):
        original()
    # A load drops whatever holds no tensor from a list, so the buckets go by number.
    for buffer in (state[index] for index in range(len(buffers))):
        for kind, buckets in buffer.items():
            buffer[kind] = {
                number: list(bucket) or [{"padding": LocalNonpersistentObject(True)}]
                for number, bucket in enumerate(buckets)
            }
    return state

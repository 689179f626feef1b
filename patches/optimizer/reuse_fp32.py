"""`--reuse-fp32-param`: the bf16 weight serves as the upper half of its fp32 main param."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.features import WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patching.swap import swapped

feature = Feature(
    "reuse_fp32", retire="Megatron stores parameter remainders without Transformer Engine."
)

OWN_MAIN_PARAMS = "keeps main params in its own way"
# By argument, or by field of the optimizer's or the data-parallel config.
CONFLICTS = {
    "optimizer_cpu_offload": "keeps main params on the host",
    "swap_optimizer": "keeps main params on the host",
    "use_precision_aware_optimizer": OWN_MAIN_PARAMS,
    "use_layer_wise_distributed_optimizer": OWN_MAIN_PARAMS,
    "use_megatron_fsdp": OWN_MAIN_PARAMS,
    "use_torch_fsdp2": OWN_MAIN_PARAMS,
    "qk_clip": "rewrites main params outside the optimizer",
    "ckpt_convert_update_legacy_dist_opt_format": "writes main params directly",
}

feature.toggle(
    "--reuse-fp32-param",
    "Keep only the lower half of each fp32 main param: the bf16 weight is its upper half. "
    "Checkpoints still hold ordinary main params.",
    config="optimizer",
)


@feature.check
def check(settings: Any, ddp_config: Any = None) -> Iterator[str]:
    if not settings.reuse_fp32_param:
        return
    flag = "--reuse-fp32-param"
    if not settings.bf16:
        yield f"{flag} needs --bf16: only a bf16 weight is half of its main param. Add --bf16."
    if settings.optimizer != "adam":
        yield (
            f"{flag} rebuilds main params inside Adam's step, and cannot serve --optimizer "
            f"{settings.optimizer}. Remove one of the two."
        )
    elif not WITHOUT_TE_OR_APEX.holds():
        yield (
            f"{flag} needs the adapter's Adam, and Transformer Engine or Apex has supplied its "
            "own. Remove the flag; Transformer Engine has --use-precision-aware-optimizer instead."
        )
    for name, reason in CONFLICTS.items():
        if getattr(settings, name, False) or getattr(ddp_config, name, False):
            other = flag_of(name)
            yield f"{flag} cannot be used with {other}, which {reason}. Remove one of the two."


@feature.wrap(
    "megatron.core.optimizer:get_megatron_optimizer",
    "Build optimizers whose main params are split, and check a config that was made in Python.",
)
def split_main_params(original: Callable, config: Any, model_chunks: list) -> Any:
    if not config.reuse_fp32_param:
        return original()
    import megatron.core.optimizer as upstream

    from mindspeed_adapter.optim import reuse

    raise_problems(list(check(config, getattr(model_chunks[0], "ddp_config", None))))
    with swapped(
        upstream,
        Float16OptimizerWithFloat16Params=reuse.SplitFloat16Optimizer,
        DistributedOptimizer=reuse.SplitDistributedOptimizer,
    ):
        return original()


@feature.wrap(
    "megatron.training.utils.common_utils:_get_param_data",
    "--log-params-norm reads the main params, and a split one is never whole.",
)
def norm_of_split_param(original: Callable) -> tuple[Any, bool]:
    from mindspeed_adapter.optim.remainders import split_of

    data, is_sharded = original()
    split = split_of(data)
    return (split.piece_norms() if split else data), is_sharded


@feature.translate
def mark_our_checkpoints(args: Any) -> None:
    """A checkpoint holds the arguments, and MindSpeed's have the same flag."""
    args.saves_ordinary_masters = True

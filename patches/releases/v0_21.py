"""Megatron 0.21."""

from argparse import SUPPRESS, Namespace
from collections.abc import Callable
from typing import Any

from mindspeed_adapter import refused
from mindspeed_adapter.features import OFF_CUDA, ON_CPU, WITHOUT_TE, Feature
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.patches.model import loss, mamba
from mindspeed_adapter.patches.platform import groups
from mindspeed_adapter.patches.platform.megatron_import import keep_triton_off_npus
from mindspeed_adapter.patching.linked import read_back
from mindspeed_adapter.patching.patch import Releases
from mindspeed_adapter.patching.swap import swapped

TESTED = ("0.21.0",)
LAYER = "megatron.core.transformer.transformer_layer:{}TransformerLayer.{}"
OPTIMIZER = "megatron.core.optimizer.optimizer_config:OptimizerConfig"
RECOMPUTE = "megatron.core.activation_policy.recompute"
MOVED = {
    **{
        LAYER.format("", name): [LAYER.format("_", name)]
        for name in ("__init__", "forward", "_maybe_unflatten_for_moe", "_maybe_reflatten_from_moe")
    },
    "megatron.core.recompute:checkpointed_forward": [f"{RECOMPUTE}.recompute:checkpointed_forward"],
    "megatron.core.tensor_parallel.random:CheckpointWithoutOutput": [
        f"{RECOMPUTE}.checkpointing:CheckpointWithoutOutput"
    ],
    "megatron.core.tensor_parallel.random:checkpoint": [f"{RECOMPUTE}.checkpointing:checkpoint"],
    "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__": [
        "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__"
    ],
    f"{OPTIMIZER}.__post_init__": [
        f"{OPTIMIZER}.validate",
        f"{OPTIMIZER}.finalize_optimizer_config",
    ],
}
# Most are options of a feature that is refused, or of Megatron's inference and RL.
LEFT_TO_MEGATRON = """
    --*inference-* --rl-* --disagg-* --host --coordinator-host --mamba-replay-* --muon-*
    --*dsa-* --gdn-* --gdp-* --*mhc-* --moe-shortcut-* --batch-invariant-* --cuda-graph-* --*fsdp-*
    --fine-grained-* --min-dynamic-* --logits-* --mtp-kd-* --mtp-ce-loss-weight
    --mtp-normalize-loss-by-main-tokens --moe-router-q* --*moe-grouped-gemm --max-steps --step-lr-*
    --max-seq-length-per-sample --stream-ckpt-dequant --layer-wise-param-layout
    --create-separate-* --overlap-outer-* --expert-num-* --eval-empty-cuda-cache --wandb-run-id
    --disable-data-sharding --*pin-memory --*persistent-workers
    --disable-check-optimizer-step-success
"""
# Arguments, by the names that the adapter reads.
RENAMED = {
    "hybrid_context_parallel": "dynamic_context_parallel",
    "logits_load_dir": "logits_load_directory",
    "logits_save_dir": "logits_save_directory",
}

platform = Feature("platform-0.21", Releases(since="0.21"), "0.20 is dropped.", is_stock=True)
feature = Feature("megatron-0.21", Releases(since="0.21"))


def start(args: Namespace, config: Any) -> dict[str, Any]:
    from megatron.training.global_vars import set_run_config

    config.validate()  # Many of the flags' checks have moved here.
    set_run_config(config)
    return {"training": True}


keep_triton_off_npus(platform, "megatron.core.fusions.fused_bias_swiglu")
platform.defaults |= {"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather"}
platform.shadows["--no-moe-grouped-gemm"] = "The adapter has it on every release."
platform.flag(
    "--dynamic-context-parallel",
    "This release's name for `--hybrid-context-parallel`, and refused where that is.",
    status="alias",
)
platform.flag("--spiky-loss-factor", "The launchers follow it.")
feature.flag("--async-write-results-mp-mode", "The writer is a thread.", status="no-effect")
NOT_FOLLOWED = """
    --mtp-kl-loss-weight --mtp-loss-early-backward --embedding-min-norm --rmsnorm-weight-decay-mult
    --mamba-kernel-backend:triton --rmsnorm-impl:te --moe-ep-invariant-combine
    --moe-training-matches-inference --moe-virtual-expert-load-balance --tensor-metrics
    --skip-sync-grad-norm-across-mp
    --no-check-optimizer-step-success=check_optimizer_step_success:True
"""
feature.refuse_flags({"The adapter's code does not follow it. Remove the flag.": NOT_FOLLOWED})
feature.refuse_flags({f"{refused.NEEDS_TE}.": "--cross-entropy-mxfp8-grad"}, WITHOUT_TE)
feature.refuse_flags({f"{refused.NEEDS_CUDA}.": "--external-gpu-device-mapping"}, OFF_CUDA)


@platform.translate
def keep_older_names(args: Namespace) -> None:
    for old, new in RENAMED.items():
        vars(args)[old] = vars(args)[new] = getattr(args, old, None) or getattr(args, new)


@platform.wrap(
    "megatron.training.arguments:_add_distributed_args",
    "`--hybrid-context-parallel` is now `--dynamic-context-parallel`.",
)
def keep_older_flag(original: Callable) -> Any:
    parser = original()
    parser.add_argument("--hybrid-context-parallel", action="store_true", help=SUPPRESS)
    return parser


@platform.wrap(
    "megatron.core.model_parallel_config:ModelParallelConfig",
    "`hybrid_context_parallel` is now `dynamic_context_parallel`.",
    runs="import",
)
def keep_older_field(cls: Any) -> None:
    cls.hybrid_context_parallel = property(lambda config: config.dynamic_context_parallel)


@platform.wrap(
    "megatron.training.initialize:initialize_megatron",
    "What it resolves, and the training state, no longer reach the arguments. Other releases read "
    "them there, from a checkpoint too.",
)
def keep_arguments_current(original: Callable) -> Any:
    from megatron.training import global_vars

    result = original()
    read_back(args := global_vars.get_args())
    if state := global_vars.get_train_state():
        vars(args).update(vars(state))
        state.__dict__ = vars(args)  # So each counter is one variable, under two names.
    return result


@platform.wrap(
    "megatron.core.models.common.embeddings.rotary_pos_embedding:RotaryEmbedding._get_cached_emb",
    "It takes the current device for an index, and the CPU's is a device.",
    retire="Megatron uses torch.accelerator.",
    when=ON_CPU,
)
def give_an_index(original: Callable) -> Any:
    import torch

    with swapped(torch.cuda, current_device=lambda: 0):
        return original()


@feature.wrap(
    "megatron.training.training:train",
    "It exits with status 0 where the batch size grows, with the job unfinished.",
    retire="A flag chooses that.",
)
def continue_at_a_new_batch_size(original: Callable) -> Any:
    return original(suppress_microbatch_rampup_handling=True)


@feature.wrap(
    "megatron.training.config.container:PretrainConfigContainer._validate_checkpoint",
    "It refuses `--ckpt-format torch` with no gloo groups, which the adapter can save and load.",
    retire=groups.NO_GLOO,
)
def do_without_gloo(original: Callable, self: Any) -> None:
    has_gloo = self.dist.use_gloo_process_groups or script_flag("disable_gloo_group")
    with swapped(self.dist, use_gloo_process_groups=bool(has_gloo)):
        original()


@feature.wrap(
    "megatron.training.config.container:PretrainConfigContainer._resolve_scheduler_step_fields",
    "With `--train-samples` and a batch size schedule, it uses a calculator that is not made yet.",
    retire="It builds its own there, as it does for `--train-iters`.",
)
def count_scheduled_iterations(original: Callable, self: Any) -> None:
    from megatron.training.config import container

    if self.train.step_batch_size_schedule is None:
        return original()
    calculator = container._build_step_batch_size_calculator(self)
    with swapped(
        container,
        update_num_microbatches=calculator.update,
        get_current_global_batch_size=calculator.get_current_global_batch_size,
    ):
        original()


feature.wrap(f"{mamba.MODEL}.forward", loss.CHUNKS, retire=loss.PROCESSOR)(loss.chunk_the_loss)

"""DualPipeV, and recomputation while a stage waits for its gradient."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of, script_flag
from mindspeed_adapter.parallel.stages import DUALPIPEV

feature = Feature("schedules", retire="Megatron has these schedules.")

ADVANCE, BUBBLE, DETACH = "--recompute-in-advance", "--recompute-in-bubble", "--dualpipev-dw-detach"
FULLY_PARALLEL = "megatron.core.dist_checkpointing.strategies.fully_parallel"
# Megatron's own schedules carry these out.
OF_MEGATRONS = """
    defer_embedding_wgrad_compute overlap_moe_expert_parallel_comm distribute_saved_activations
    fine_grained_activation_offloading moe_paged_stash use_megatron_fsdp use_torch_fsdp2
    num_microbatches_with_partial_activation_checkpoints
""".split()  # noqa: SIM905

feature.flag(
    "--schedules-method",
    "`dualpipev`: rank r has stages r and 2 PP - 1 - r, so the first has the loss too.",
    config="model",
    choices=("dualpipev",),
)
feature.toggle(
    DETACH,
    "As DualPipeV fills and drains, send the input's gradient on before computing the weights'.",
    config="model",
)
feature.toggle(
    ADVANCE,
    "Recompute a stage's layers before waiting for its gradient, and not on the last stage.",
    config="model",
)
feature.toggle(
    BUBBLE,
    "Keep the activations of at most PP x VPP passes, and recompute the others in advance.",
    config="model",
)


def _chosen(settings: Any) -> list[str]:
    given = (settings.schedules_method, settings.recompute_in_advance, settings.recompute_in_bubble)
    return [flag for flag, is_on in zip((DUALPIPEV, ADVANCE, BUBBLE), given, strict=True) if is_on]


@feature.check
def check_job(args: Namespace) -> Iterator[str]:
    for flag in _chosen(args)[:1]:
        if args.rollout_batch_size is not None:
            yield f"RL's trainer and weight sync follow Megatron's schedules. Remove {flag}."
        if args.hybrid_layer_pattern or args.is_hybrid_model:
            yield f"{flag} is for GPT models, and a hybrid stack lays itself out. Remove it."
    if args.dualpipev_dw_detach and not (
        args.gradient_accumulation_fusion or args.gemm_gradient_accumulation_fusion
    ):
        yield f"{DETACH} delays accumulating matmuls. Remove --no-gradient-accumulation-fusion."


@feature.check
@feature.check_config
def check_schedule(settings: Any) -> Iterator[str]:
    if settings.dualpipev_dw_detach and not settings.schedules_method:
        yield f"{DETACH} would have no effect. Add {DUALPIPEV}."
    for flag in _chosen(settings)[:1]:
        if settings.pipeline_model_parallel_size < 2:
            yield f"{flag} needs a --pipeline-model-parallel-size of 2 or more."
        others = [flag_of(dest) for dest in OF_MEGATRONS if getattr(settings, dest, False)]
        for other in others + ["--cuda-graph-impl"] * (settings.cuda_graph_impl != "none"):
            yield f"{other} is part of Megatron's own schedules. Remove it, or {flag}."
        group = settings.microbatch_group_size_per_vp_stage
        if group is not None and group < settings.pipeline_model_parallel_size:
            yield (
                f"With {flag}, the ranks would wait for each other for ever. Raise "
                "--microbatch-group-size-per-virtual-pipeline-stage to at least the PP size."
            )
    granularity, count = settings.recompute_granularity, settings.recompute_num_layers
    is_block = granularity == "full" and settings.recompute_method == "block"
    if settings.recompute_in_advance and not (
        count and (is_block or (settings.swap_attention and not granularity))
    ):
        yield (
            f"{ADVANCE} needs --recompute-num-layers, with --recompute-granularity full "
            "--recompute-method block or with --swap-attention. It holds a whole stage's "
            "activations at once, which `uniform` is meant to avoid."
        )
    if settings.recompute_in_bubble and (
        granularity
        or count
        or settings.swap_attention
        or settings.enable_recompute_layers_per_pp_rank
    ):
        yield (
            f"{BUBBLE} chooses what to recompute. Remove --recompute-granularity, "
            "--recompute-num-layers, --enable-recompute-layers-per-pp-rank and --swap-attention."
        )


@feature.wrap(
    "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
    "Its layout deals the stages round the ranks, and DualPipeV's come back.",
)
def fold_layout(original: Callable, self: Any) -> None:
    original()
    layout, chunks = self.pipeline_model_parallel_layout, self.virtual_pipeline_model_parallel_size
    if self.recompute_in_bubble and (self.schedules_method or not chunks):
        raise AdapterError(
            f"{BUBBLE} needs --num-layers-per-virtual-pipeline-stage. The other schedules keep no "
            "more than about one model's activations as it is."
        )
    if self.schedules_method:
        from mindspeed_adapter.training.schedule import VLayout

        if layout is None or chunks != 2 or (self.mtp_standalone and type(layout) is not VLayout):
            raise AdapterError(
                f"{DUALPIPEV} needs a --pipeline-model-parallel-layout of two stages a rank, "
                "with any multi-token prediction in the last."
            )
        layout = VLayout(layout.input_data, self.pipeline_model_parallel_size)
        self.pipeline_model_parallel_layout, self.mtp_standalone = layout, False


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "Its callers put the output layer on the last rank.",
)
def end_on_the_first_rank(original: Callable, config: Any, vp_stage: int | None) -> None:
    if not config.schedules_method:
        return original()
    from megatron.core import mpu

    if not script_flag("feeds_dualpipev"):
        raise AdapterError(
            f"Under {DUALPIPEV} the first rank needs the labels, and only the adapter's launchers "
            "read them there. Use one of those, or --num-layers-per-virtual-pipeline-stage."
        )
    original(post_process=vp_stage == 1 and mpu.get_pipeline_model_parallel_rank() == 0)


@feature.wrap(
    f"{FULLY_PARALLEL}:distribute_main_replicas_with_precomputed_distribution",
    "It makes a rank the writer of all its copies of a shard, and the first has two embeddings.",
)
def write_one_copy(original: Callable, sharded_state_dict: dict) -> None:
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
    from megatron.core.dist_checkpointing.utils import _sharded_tensor_shard_id

    original()
    seen = set()
    for shard in nested_values(sharded_state_dict) if script_flag("schedules_method") else ():
        if isinstance(shard, ShardedTensor) and is_main_replica(shard.replica_id):
            if (place := _sharded_tensor_shard_id(shard)) in seen:
                shard.replica_id = 1
            seen.add(place)


@feature.wrap(
    f"{FULLY_PARALLEL}:_fill_in_deferred_sharded_items",
    "It gives a rank's copies of a shard one tensor, so two embeddings would share their moments.",
)
def load_copies_apart(original: Callable, sharded_state_dict: dict) -> None:
    import torch
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace

    seen = set()

    def apart(x: Any) -> Any:
        is_repeated = isinstance(x, torch.Tensor) and id(x) in seen
        seen.add(id(x))
        return x.clone() if is_repeated else x

    original()
    if script_flag("schedules_method"):
        dict_list_map_inplace(apart, sharded_state_dict)


def run_schedule(original: Callable, model: Any, **given: Any) -> Any:
    from megatron.core.utils import get_model_config

    if not _chosen(get_model_config(model[0] if isinstance(model, list) else model)):
        return original()
    from mindspeed_adapter.training.schedule import Run

    return Run(model, **given)()


for _kind in ("with", "without"):
    feature.wrap(
        f"megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_{_kind}_interleaving",
        "Its order of passes is fixed, and it recomputes only once the gradient has come.",
    )(run_schedule)


@feature.wrap(
    "megatron.core.tensor_parallel.random:checkpoint",
    "Its recomputation can start only in backward.",
)
def checkpoint_early(
    original: Callable, function: Callable, distribute_saved_activations: bool, args: tuple
) -> Any:
    import torch

    from mindspeed_adapter.layers.recompute import checkpoint

    is_recorded = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in args)
    ours = checkpoint.get()
    return ours(function, *args) if ours and is_recorded else original()

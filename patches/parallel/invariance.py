"""A result does not depend on the layout, or on padding. Megatron's does, in these places."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import log_rank_0, script_flag
from mindspeed_adapter.patching.swap import swapped

feature = Feature("invariance", retire="Megatron's result is the same under any layout.")
BALANCING = "--moe-router-load-balancing-type"
DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"


def _is_padded(args: Namespace) -> bool:
    return args.is_instruction_dataset or bool(args.rollout_batch_size)


def _drops_from_parts(args: Namespace) -> bool:
    """Whether a capacity applies, and a rank's places are not just a micro-batch's tokens."""
    is_split = args.tensor_model_parallel_size * args.context_parallel_size > 1
    return args.moe_expert_capacity_factor is not None and (is_split or _is_padded(args))


@feature.translate
def send_only_kept_tokens(args: Namespace) -> None:
    """Rows that fill a capacity have the weight 0, so only an expert bias would notice them."""
    if args.moe_router_enable_expert_bias or not _drops_from_parts(args):
        return
    if args.moe_pad_expert_input_to_capacity:
        args.moe_pad_expert_input_to_capacity = False
        log_rank_0(
            "--moe-pad-expert-input-to-capacity has no effect under TP or CP, or with padding: "
            "the capacity is a whole micro-batch's, and only the kept tokens are sent."
        )


@feature.check
def check_routing(args: Namespace) -> Iterator[str]:
    if not args.num_experts:
        return
    tp, cp = args.tensor_model_parallel_size, args.context_parallel_size
    is_padded = _is_padded(args)
    kinds = args.moe_router_load_balancing_type
    by_place = {
        "--moe-pad-expert-input-to-capacity": args.moe_pad_expert_input_to_capacity,
        "--moe-token-drop-policy position": args.moe_token_drop_policy == "position",
    }
    for flag in filter(by_place.get, by_place):
        if _drops_from_parts(args):
            yield f"{flag} would drop other tokens under TP or CP, or with padding. Remove it."
    has_replicas = args.world_size > tp * cp * args.pipeline_model_parallel_size
    if "global_aux_loss" in kinds and (has_replicas or is_padded):
        yield f"{BALANCING} global_aux_loss changes with DP and with padding. Use seq_aux_loss."
    if "quantile_balancing" in kinds and is_padded:
        yield f"{BALANCING} quantile_balancing would count padding. Use an expert bias."


def draw_whole_tensors(original: Callable, self: Any, config: Any) -> None:
    from mindspeed_adapter.layers.initial_weights import build_and_draw

    def build() -> None:
        original()
        # Beside a prediction layer's copy of a tied embedding, the last stage's output weight is
        # never read, and no checkpoint that holds it can be saved and loaded.
        if self.share_embeddings_and_output_weights and self.mtp_process and self.post_process:
            self.output_layer.weight = None

    # A program with no arguments seeds the generators itself, and may build several models.
    if (seed := script_flag("seed")) is None or not config.perform_initialization:
        build()
    else:
        build_and_draw(build, self, seed, script_flag("unpadded_vocab_size"))


for _model in ("gpt.gpt_model:GPTModel", "hybrid.hybrid_model:HybridModel"):
    feature.wrap(
        f"megatron.core.models.{_model}.__init__",
        "Its initial weights change with TP, PP and EP. Drawn on the host, experts come in twins.",
    )(draw_whole_tensors)


@feature.wrap(
    "megatron.training.training:train_step",
    "Data- and context-parallel ranks share a seed, and so their dropout masks. Most checkpoints "
    "hold only one of those ranks' generators.",
)
def seed_each_replica(original: Callable) -> Any:
    import numpy
    from megatron.core import mpu, tensor_parallel
    from megatron.training import get_args

    from mindspeed_adapter.layers.initial_weights import seed_of

    args, group = get_args(), mpu.get_data_parallel_group(with_context_parallel=True)
    is_random = args.hidden_dropout or args.attention_dropout or args.moe_input_jitter_eps
    if is_random and group.size() > 1 and not args.te_rng_tracker:  # CUDA graphs hold its states.
        shared = numpy.random.randint(2**31)  # The ranks agree on it, and any checkpoint has it.
        tensor_parallel.model_parallel_cuda_manual_seed(seed_of(int(shared), group.rank()))
    return original()


@feature.wrap(
    "megatron.core.optimizer.optimizer:ChainedOptimizer.prepare_grads",
    "The loss takes the first optimizer's scale, and the experts' optimizer divides by its own.",
)
def keep_one_loss_scale(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.optim.build import with_one_scale

    return with_one_scale(original, self.chained_optimizers)


@feature.wrap(
    f"{DDP}.start_grad_sync",
    "With several optimizer instances, nothing records that a pipeline has started the reduction. "
    "It also scatters the gradients that --save-wgrads-interval needs whole.",
)
def note_reduction(original: Callable, self: Any) -> None:
    with ExitStack() as stack:
        for group in self.bucket_groups + self.expert_parallel_bucket_groups:
            start = partial(group.start_grad_sync, force_all_reduce=self.force_all_reduce)
            stack.enter_context(swapped(group, start_grad_sync=start))
        original()
    self.has_started_reduction = self.ddp_config.num_distributed_optimizer_instances > 1


@feature.wrap(
    f"{DDP}.finish_grad_sync",
    "It takes a step whose hooks started no reduction for the first, and reduces a second time.",
)
def reduce_once(original: Callable, self: Any) -> None:
    with ExitStack() as stack:
        if vars(self).pop("has_started_reduction", False):
            for group in self.bucket_groups + self.expert_parallel_bucket_groups:
                stack.enter_context(swapped(group, is_first_batch=False))
        original()


@feature.wrap(
    "megatron.core.tensor_parallel.layers:RowParallelLinear.__init__",
    "Under sequence parallelism it sums an expert's bias gradient over TP ranks, which hold other "
    "experts or have summed it already.",
)
def keep_expert_biases_apart(original: Callable, self: Any) -> None:
    original()
    if self.is_expert and self.bias is not None and self.tp_group.size() == 1:
        self.bias.sequence_parallel = False


@feature.wrap(
    "megatron.training.utils.common_utils:calc_params_l2_norm",
    "Under `--overlap-param-gather` and without bf16, it reads other ranks' weights a step late.",
)
def gather_before_the_norm(original: Callable, model: Any) -> Any:
    if script_flag("overlap_param_gather") and not script_flag("bf16"):
        for chunk in model if isinstance(model, list) else [model]:
            chunk.start_param_sync(force_sync=True)
    return original()


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel._preprocess",
    "Under sequence parallelism, only the first stage takes its slice of a padding mask.",
)
def slice_padding_mask(original: Callable, self: Any, padding_mask: Any) -> Any:
    if padding_mask is None or self.pre_process or not self.config.sequence_parallel:
        return original()
    group, length = self.pg_collection.tp, len(self.decoder.input_tensor)
    is_whole = padding_mask.shape[1] > length
    return original(padding_mask=padding_mask.split(length, 1)[group.rank() * is_whole])


@feature.wrap(
    "megatron.core.transformer.multi_token_prediction:MultiTokenPredictionLayer._get_embeddings",
    "It shifts a padding mask, so that a sample's last place counts only if nothing pads it.",
)
def leave_padding_mask(original: Callable, padding_mask: Any) -> Any:
    tokens, positions, _, *rest = original(padding_mask=None)
    return tokens, positions, padding_mask, *rest


@feature.wrap(
    "megatron.core.datasets.gpt_dataset:GPTDataset.__getitem__",
    "Where the text holds the pad token, it feeds the model token 0. And one sample's loss mask "
    "can stick to later ones.",
    retire="Megatron replaces only the padding that it adds.",
)
def keep_pad_tokens(original: Callable, self: Any) -> Any:
    import torch

    pad = self._pad_token_id
    with swapped(self, _pad_token_id=-1):
        sample = original()
    self.cached_loss_mask = torch.ones_like(sample["loss_mask"])
    return sample | {"loss_mask": sample["loss_mask"] * (sample["labels"] != pad)}

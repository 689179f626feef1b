"""Megatron 0.20."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mindspeed_adapter import refused
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.features import OFF_CUDA, ON_NPU, WITHOUT_TE, Feature
from mindspeed_adapter.patches.model import mamba
from mindspeed_adapter.patches.model.scales import ATTENTION_CAP
from mindspeed_adapter.patches.platform.megatron_calls import skip_warm_up
from mindspeed_adapter.patches.platform.megatron_import import (
    do_without_triton,
    keep_triton_off_npus,
)
from mindspeed_adapter.patching.patch import Releases
from mindspeed_adapter.patching.swap import swapped

TESTED = ("0.20.1",)
MOVED: dict[str, list[str]] = {}
# Most are options of a feature that is refused, or of Megatron's inference and RL.
LEFT_TO_MEGATRON = """
    --inference-* --no-inference-* --rl-* --no-rl-* --refit-* --otel-* --triton-* --muon-*
    --csa-* --*dsa-* --gdn-* --gdp-* --mhc-* --wide-residual-* --residual-stream-* --moe-shortcut-*
    --output-projection-* --batch-invariant-* --cuda-graph-* --gtp-* --*fsdp-* --expert-*-strategy
    --tensor-parallel-num-sequence-shards --moe-hybridep-* --moe-megakernel-backend-config
    --*moe-router-aux-loss-fusion --moe-router-skip-muon --keep-mtp-in-bf16 --varlen-* --sft-*
    --ckpt-* --*save-tokenizer-assets --use-gigatoken
"""

platform = Feature("platform-0.20", Releases(since="0.20"), is_stock=True)
feature = Feature("megatron-0.20", Releases(since="0.20"))


def start(args: Namespace, config: Any) -> dict[str, Any]:
    from megatron.training import global_vars
    from megatron.training.argument_utils import resolve_tokenizer_vocab_size

    global_vars.set_run_config(config)
    global_vars.initialize_runtime_services(args, training=True)
    resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    return {"training": True}


do_without_triton(platform, "megatron.core.ssm.ops.common.causal_conv1d_varlen")
do_without_triton(platform, "megatron.core.ssm.ops.mamba2.batch_invariant_decode")
for _module in ("fused_embedding_wgrad", "fused_moe_residual_add", "fused_row_copy"):
    keep_triton_off_npus(platform, f"megatron.core.fusions.{_module}")

platform.replace(
    "megatron.training.kernel_warmup:warmup_training_kernels",
    "Nothing is compiled, so there is nothing to warm up.",
    retire="`--disable-jit-fuser` skips the warm-up.",
    when=OFF_CUDA,
)(skip_warm_up)

PROBES = "megatron.core.ssm.ops.gdp.common"
NO_PROBE = "As it is imported, it would open device 0 and ask for its CUDA capability."
_probing = ExitStack()


@platform.wrap(PROBES, NO_PROBE, retire="It asks when used.", when=ON_NPU, runs="before-import")
def hide_the_device() -> None:
    import torch

    _probing.enter_context(swapped(torch.cuda, is_available=lambda: False))


@platform.wrap(PROBES, NO_PROBE, retire="It asks when used.", when=ON_NPU, runs="import")
def show_the_device(_: Any) -> None:
    _probing.close()


@platform.replace(f"{PROBES}:check_shared_mem", NO_PROBE, retire="It asks when used.", when=ON_NPU)
def have_no_shared_memory(arch: str) -> bool:
    return False


@platform.wrap(
    "megatron.core.transformer.multi_latent_attention",
    "Its `QuantizedTensor` is None without Transformer Engine, and `isinstance` refuses that.",
    retire="It guards that case.",
    when=WITHOUT_TE,
    runs="import",
)
def have_no_quantized_tensor(module: Any) -> None:
    module.QuantizedTensor = type("QuantizedTensor", (), {})


@platform.replace(
    "megatron.core.tensor_parallel.inference_layers:is_inference_column_parallel_linear",
    "Its classes are mocks without Transformer Engine, and `isinstance` refuses those.",
    retire="It guards that case.",
    when=WITHOUT_TE,
)
def is_never_inference_linear(module: Any) -> bool:
    return False


platform.defaults["muon_tp_mode"] = "blockwise"
feature.shadows |= {
    "--original-max-position-embeddings": "Under YaRN it has upstream's meaning.",
    "--use-fused-mhc": "Upstream's is for its own hyper-connections, which are refused.",
}
feature.flag("--attn-logit-softcapping", ATTENTION_CAP)
NOT_FOLLOWED = """
    --activation-func-tanh-clamp-scale --activation-func-tanh-clamp-scale-linear
    --enable-mhc-connections --wide-residual=wide_residual_num_streams
    --moe-num-hash-layers --moe-shortcut-connection --moe-use-norm-before-up-proj --mtp-hsm
    --freeze-base-model-for-mtp --output-logit-dtype=logit_dtype
    --attention-cp-layout:zigzag --linear-cp-layout:zigzag --linear-cp-mode:headwise
    --sequence-packing-scheduler --pad-packed-seq-alignment --use-varlen-dataset
    --train-full-dataset
"""
feature.refuse_flags({"The adapter's code does not follow it. Remove the flag.": NOT_FOLLOWED})
# Configs have it by default, and only DeepSeek-V4's attention reads it.
UNREAD = {"MLA does not read it. Use --latent-norm-epsilon.": "--attention-latent-norm-epsilon"}
feature.refuse_flags(UNREAD, in_configs=False)
OF_TE = """
    --moe-megakernel-backend --moe-use-grouped-tensor
    --moe-dispatch-fwd-dtype:bf16 --moe-combine-bwd-dtype:bf16
"""
feature.refuse_flags({f"{refused.NEEDS_TE}.": OF_TE}, WITHOUT_TE)


@feature.replace(
    "megatron.training.datasets.sft_dataset:SFTDataset._calculate_padding_divisor",
    "It pads conversations for the parallel layout, which changes what fits in a sample.",
    retire="Megatron can split documents of any length.",
    when=WITHOUT_TE,
)
def leave_conversations_unpadded(self: Any) -> int:
    return 1


@feature.wrap(
    "megatron.training.training:_get_samples_seen_in_iteration",
    "It opens a communicator for the pipeline, to share a count that the launchers never report.",
    retire="It is told whether a script reports one.",
)
def count_without_a_broadcast(original: Callable, args: Namespace) -> int:
    from megatron.training import training

    if getattr(args, "may_report_samples", True):
        return original()
    with swapped(training, get_pg_size=lambda group: 1):
        return original()


@feature.wrap(
    "megatron.core.models.gpt.gpt_layer_specs:get_gpt_mtp_block_spec_for_backend",
    "It is now given the model's own spec, and takes no class but its own layer.",
    retire="It takes any layer spec.",
)
def predict_with_the_last_layer(original: Callable, config: Any, spec: Any) -> Any:
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    if choose := getattr(spec, "params", {}).get("choose"):
        return original(spec=TransformerBlockSubmodules([choose(config, config.num_layers)]))
    return original()


# The rest ends with this release, and all but one patch serve the earlier ones too.
ending = partial(feature.wrap, retire="0.20 is dropped.", releases=Releases(before="0.21"))


@ending(
    "megatron.core.transformer.multi_token_prediction:process_mtp_loss",
    "Each shard would weigh its predictions by its own token counts.",
)
def weigh_predictions_alike(original: Callable, cp_group: Any, config: Any, **given: Any) -> Any:
    import copy

    import torch
    from megatron.core.transformer import multi_token_prediction

    from mindspeed_adapter.layers.objective import summed

    if cp_group is None or cp_group.size() == 1:
        return original()
    if given.get("mtp_input_mask") is not None:
        raise AdapterError("mtp_input_mask needs Megatron 0.21 under context parallelism.")
    roll, loss = multi_token_prediction.roll_tensor, given["compute_language_model_loss"]

    def roll_and_count(*args: Any, **kwargs: Any) -> tuple:
        shifted, count = roll(*args, **kwargs)
        return shifted, None if count is None else summed(count, cp_group)

    labels, mask = given["labels"], given["loss_mask"]
    text = given.get("input_ids") if labels is None else labels
    if config.calculate_per_token_loss and text is not None:
        # Here gradients are summed, and it would multiply by this shard's count of the main loss.
        mask = torch.ones_like(text) if mask is None else mask
        if labels is None:
            mask = roll(mask, -1, -1, cp_group, given.get("packed_seq_params"))[0]
        config = copy.copy(config)
        config.calculate_per_token_loss = False
        config.mtp_loss_scaling_factor *= summed(mask.sum(), cp_group) / cp_group.size()
    with swapped(multi_token_prediction, roll_tensor=roll_and_count):
        # Both its gradients and its logged value are then averaged over the group.
        return original(
            config=config, compute_language_model_loss=lambda *args: loss(*args) * cp_group.size()
        )


@ending(
    "megatron.training.training:train",
    "It exits with status 0 where the batch size grows, with the job unfinished.",
    releases=Releases("0.20", "0.21"),
)
def continue_at_a_new_batch_size(original: Callable) -> Any:
    from megatron.training import global_vars, training

    update, rl = training.update_num_microbatches, global_vars.get_run_config().rl

    def update_and_go_on(*args: Any, consistency_check: bool = True, **kwargs: Any) -> None:
        update(*args, consistency_check=consistency_check, **kwargs)
        # It decides between an unchecked update and a checked one, and only this option exempts.
        rl.rl_use_sequence_packing = is_packing or not consistency_check

    is_packing = rl.rl_use_sequence_packing
    with swapped(training, update_num_microbatches=update_and_go_on):
        return original()


@ending(f"{mamba.MODEL}.forward", "It has no output processor, for the chunked loss.")
def chunk_the_loss(original: Callable, self: Any, labels: Any) -> Any:
    from mindspeed_adapter.layers.loss import loss_in_chunks

    is_chunked = self.config.loss_chunk_size and self.post_process and not self.mtp_process
    if not is_chunked or labels is None:
        return original()
    with swapped(self, post_process=False):
        hidden = original()
    is_tied = self.share_embeddings_and_output_weights
    return loss_in_chunks(
        hidden_states=hidden,
        output_layer=self.output_layer,
        output_weight=self.shared_embedding_or_output_weight() if is_tied else None,
        labels=labels,
    )


@ending(
    "megatron.training.wandb_utils:on_save_checkpoint_success",
    "It would record a checkpoint that is not published yet.",
)
def record_once_published(original: Callable, **given: Any) -> None:
    from mindspeed_adapter.checkpoints.saving import staging

    if staging is None:
        return original()
    old, new = str(staging.path), str(staging.root)
    paths = {name: x.replace(old, new) for name, x in given.items() if isinstance(x, str)}
    staging.reports.append(partial(original, **paths))

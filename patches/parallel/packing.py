"""Packed documents: their offsets reach every layer of every stage, and no mask is built."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import OFF_CUDA, Feature
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.patching.swap import swapped

feature = Feature("packing", retire="It allows for context and sequence parallelism.")

LAYER = "megatron.core.transformer.transformer_layer:TransformerLayer"

feature.flag(
    "--reset-attention-mask",
    "Documents that end in EOD are packed, and attend only to themselves. No mask is built.",
    config="model",
)
feature.flag(
    "--fix-sub-seq-length",
    "For benchmarks: under `--reset-attention-mask`, a document ends every N tokens, not at EOD.",
    type=int,
    default=-1,
)


@feature.translate
def pack_instead_of_masking(args: Namespace) -> None:
    """Megatron's scripts pass offsets on under `--dataloader-inter-document-masking`.

    If the user asks for that itself, the index's documents count, as upstream. The answer is kept,
    because arguments may be validated twice.
    """
    uses_eod = args.reset_attention_mask and not args.dataloader_inter_document_masking
    args.reset_attention_mask = vars(args).setdefault("documents_end_at_eod", uses_eod)
    if args.reset_attention_mask and args.use_flash_attn:
        args.dataloader_inter_document_masking = True
    args.create_attention_mask_in_dataloader = args.reset_attention_mask and not args.use_flash_attn


@feature.check
def check_packing(args: Namespace) -> Iterator[str]:
    if args.sft and (args.reset_attention_mask or args.reset_position_ids):
        yield "--sft keeps conversations apart already. Remove the --reset-* flags."
    if (fixed := args.fix_sub_seq_length) > 0:
        if not (args.reset_attention_mask and args.use_flash_attn) or args.is_instruction_dataset:
            yield (
                "--fix-sub-seq-length needs --reset-attention-mask, flash attention and "
                "pretraining text, and no --dataloader-inter-document-masking."
            )
        elif fixed > (args.seq_length or fixed):
            yield f"--fix-sub-seq-length {fixed} is above --seq-length {args.seq_length}. Lower it."
    if args.use_flash_attn:
        return
    remedy = "Remove --no-use-flash-attn and --attention-backend."
    if args.sft or args.dataloader_inter_document_masking:
        yield f"--sft and --dataloader-inter-document-masking need flash attention. {remedy}"
    has_middle_stages = (
        args.pipeline_model_parallel_size > 2
        or args.num_layers_per_virtual_pipeline_stage
        or args.num_virtual_stages_per_pipeline_rank
        or (args.pipeline_model_parallel_layout or "").count("|") > 1
    )
    if args.reset_attention_mask and has_middle_stages:
        yield (
            "Without flash attention, --reset-attention-mask would be lost on the middle pipeline "
            f"stages, which read no mask. {remedy}"
        )


@feature.wrap(
    "megatron.core.datasets.gpt_dataset:GPTDataset.__getitem__",
    "`--reset-attention-mask` gives each document's offset, not an S x S mask.",
    retire="Megatron's dataset can end packed documents at EOD.",
)
def end_documents_at_eod(original: Callable, self: Any) -> Any:
    from mindspeed_adapter.data.documents import with_document_ends

    if self.config.reset_attention_mask and self.config.inter_document_masking:
        return with_document_ends(lambda: original(), self.config)
    return original()


@feature.wrap(
    "megatron.training.training:update_seqlen_stats_from_cu_seqlens",
    "It counts a packed sequence's tokens in float64 on the device, and an NPU has no float64.",
    retire="It counts in integers.",
    when=OFF_CUDA,
)
def count_on_host(original: Callable, cu_seqlens: Any) -> None:
    import torch

    with swapped(torch.cuda, is_available=lambda: False):
        original(cu_seqlens=None if cu_seqlens is None else cu_seqlens.cpu())


def _script_packs() -> bool:
    """Whether the flags make the training script lay each micro-batch's samples end to end."""
    return any(map(script_flag, ("sft", "dataloader_inter_document_masking")))


@feature.wrap(
    "megatron.core.datasets.blended_megatron_dataset_builder:"
    "BlendedMegatronDatasetBuilder.__init__",
    "Every stage reads the documents' offsets, but upstream's script gives middle stages no data.",
    retire="Megatron's script builds packed datasets on every stage.",
)
def build_on_every_stage(original: Callable, self: Any) -> None:
    from megatron.core import mpu

    original()
    if _script_packs():
        asked = self.is_built_on_rank
        self.is_built_on_rank = lambda: mpu.get_tensor_model_parallel_rank() == 0 or asked()
        # The config is what is sent to the loader's worker processes.
        self.config.fix_sub_seq_length = script_flag("fix_sub_seq_length")


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel._preprocess",
    "Each forward pass reads the documents' offsets anew, since a script may reuse their buffer.",
    retire="Megatron hands the layers offsets that are on the host.",
)
def read_cu_seqlens_again(original: Callable) -> Any:
    from mindspeed_adapter.layers.token_layout import forget_cu_seqlens

    forget_cu_seqlens()
    return original()


def send_whole_packs(original: Callable, seq_length: int, micro_batch_size: int) -> Any:
    if _script_packs():
        seq_length, micro_batch_size = seq_length * micro_batch_size, 1
    return original(seq_length=seq_length, micro_batch_size=micro_batch_size)


for _kind in ("with", "without"):
    feature.wrap(
        f"megatron.core.pipeline_parallel.schedules:forward_backward_pipelining_{_kind}_interleaving",
        "A stage sends a packed sequence as [B * S, 1, H], and the next would receive it as [S, B, "
        "H].",
        retire="Megatron's pipeline knows the shape of a packed sequence.",
    )(send_whole_packs)


@feature.wrap(
    "megatron.core.models.common.embeddings.rope_utils:apply_rotary_pos_emb",
    "Megatron rotates a packed sequence one document at a time, and only at lengths that 2 x CP "
    "divides.",
    retire="Megatron can split documents of any length.",
)
def rotate_pack_at_once(
    original: Callable, t: Any, freqs: Any, config: Any, cu_seqlens: Any, cp_group: Any
) -> Any:
    from megatron.core import mpu

    from mindspeed_adapter.layers.token_layout import packed_freqs

    if cu_seqlens is None or config.apply_rope_fusion:
        return original()
    group = mpu.get_context_parallel_group() if cp_group is None else cp_group
    freqs = packed_freqs(freqs, len(t), cu_seqlens, group)
    return original(t=t[:, None], freqs=freqs, cu_seqlens=None, cp_group=group).squeeze(1)


@feature.wrap(
    "megatron.core.transformer.multi_latent_attention:_prepare_mla_core_attention_value",
    "It pads a packed sequence's values to the keys' width, and the zeros would be sent and kept.",
    retire="Only Transformer Engine's attention gets padded values.",
)
def leave_values_narrow(original: Callable, parallel_attention: Any, packed_seq_params: Any) -> Any:
    from mindspeed_adapter.layers.attention import FlashAttention

    is_ours = isinstance(parallel_attention.core_attention, FlashAttention)
    return original(packed_seq_params=None if is_ours else packed_seq_params)


@feature.wrap(
    f"{LAYER}._maybe_unflatten_for_moe",
    "It finds a packed sequence's samples by their whole length, though a rank holds only a part "
    "of each.",
)
def find_samples(
    original: Callable, self: Any, hidden_states: Any, padding_mask: Any, packed_seq_params: Any
) -> Any:
    from mindspeed_adapter.layers.objective import unpack_samples

    return unpack_samples(original, self, hidden_states, padding_mask, packed_seq_params)


@feature.wrap(f"{LAYER}._maybe_reflatten_from_moe", "The inverse of `_maybe_unflatten_for_moe`.")
def join_samples(
    original: Callable, self: Any, output: Any, packed_seq_params: Any, mbs: Any
) -> Any:
    from mindspeed_adapter.layers.objective import repack_samples

    return repack_samples(original, self, output, packed_seq_params, mbs)

"""Multi-latent attention without Transformer Engine."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.messages import dest_of, flag_of
from mindspeed_adapter.models.config import LATENT_EPSILON

feature = Feature("mla")

feature.flag(
    "--multi-latent-attention",
    "MLA on flash attention, with or without a `--spec`, and without Transformer Engine.",
)
feature.toggle(
    "--mla-mm-split",
    "Compute each up-projection as two matmuls, so that no output is a slice. The parameters "
    "stay whole, and MindSpeed-LLM's split ones load with or without the flag.",
    config="model",
)
feature.toggle(
    "--recompute-mla-up-proj",
    "`--recompute-modules mla_up_proj`, under any `--recompute-granularity`.",
    status="alias",
    config="model",
)
feature.toggle(
    "--mtp-mem-efficient-logits",
    "`--use-fused-cross-entropy`, which is on by default. It keeps one copy of each depth's "
    "logits, in their own dtype.",
    status="alias",
)

feature.flag(
    "--latent-norm-epsilon",
    "Of MLA's two latent norms. As in transformers, `--norm-epsilon` does not reach them.",
    config="model",
    type=float,
    default=LATENT_EPSILON,
)
feature.toggle(
    "--mtp-before-final-norm",
    "Each prediction layer reads the state before the final norm, as in MindSpeed-LLM. Loading a "
    "checkpoint that MindSpeed-LLM trained sets it.",
    config="model",
)
SCALES = ("--enable-mla-scale-q-lora", "--enable-mla-scale-kv-lora")
for _flag in SCALES:
    _note = "Multiply that latent, after its norm, by the root of the hidden size over its rank."
    feature.toggle(_flag, _note, config="model")

WIDTHS = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")


@feature.check
def check_prediction(args: Namespace) -> Iterator[str]:
    if args.mtp_before_final_norm and not args.mtp_num_layers:
        yield "--mtp-before-final-norm would have no effect. Add --mtp-num-layers."
    if args.mtp_mem_efficient_logits and not args.use_fused_cross_entropy:
        yield "--mtp-mem-efficient-logits is the fused loss. Remove --no-use-fused-cross-entropy."


@feature.check
@feature.check_config
def check_up_projections(settings: Any) -> Iterator[str]:
    for flag in ("--mla-mm-split", "--recompute-mla-up-proj", *SCALES):
        if not getattr(settings, dest_of(flag)):
            continue
        if not settings.multi_latent_attention:
            yield f"{flag} would have no effect. Add --multi-latent-attention."
        elif not WITHOUT_TE.holds():
            yield f"{flag} does not work beside Transformer Engine. Remove the flag."


@feature.check_config
def check_mla(config: Any) -> Iterator[str]:
    if not config.multi_latent_attention:
        return
    if not hasattr(config, "kv_lora_rank"):
        yield "multi_latent_attention needs an MLATransformerConfig."
        return
    for name in WIDTHS:
        if (width := getattr(config, name)) is not None and width < 1:
            yield f"{flag_of(name)} is {width}. Make it at least 1, or remove the flag."
    if config.qk_pos_emb_head_dim % 2:
        yield "--qk-pos-emb-head-dim must be even, since RoPE rotates pairs of channels."
    if config.rotary_percent != 1:
        yield "MLA rotates --qk-pos-emb-head-dim channels. Remove --rotary-percent."
    if config.enable_mla_scale_q_lora and not config.q_lora_rank:
        yield f"{SCALES[0]} would have no effect. Add --q-lora-rank."
    is_scaled = config.enable_mla_scale_q_lora or config.enable_mla_scale_kv_lora
    if is_scaled and (config.enable_dsa_indexer or config.kv_compress):
        yield f"Sparse attention has no scaled latents. Remove {' and '.join(SCALES)}."
    if config.qk_l2_norm:
        yield "MLA has no L2 norm of queries and keys. Remove --qk-l2-norm."
    # Megatron turns it on by itself unless the other biases are disabled.
    if config.add_qkv_bias and not config.add_bias_linear:
        yield "MLA's projections have no bias. Remove --add-qkv-bias."
    if config.rope_scaling_type in ("llama3", "longrope"):
        yield "MLA has no Llama 3 RoPE scaling or LongRoPE. Use --rope-scaling-type yarn."


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "Each MLA layer makes its own rotary table, and Megatron's cache of them holds only 32.",
    retire="The model passes MLA its angles, as it does other attention.",
)
def one_rotary_table(original: Callable, self: Any) -> None:
    from mindspeed_adapter.layers.mla import share_rotary

    original()
    share_rotary(self)


@feature.wrap(
    "megatron.core.models.gpt.gpt_model:GPTModel.__init__",
    "Its prediction layers read the state after the final norm, and MindSpeed-LLM's before it.",
)
def read_before_norms(original: Callable, self: Any) -> None:
    from mindspeed_adapter.layers.prediction import predict_before_final_norms

    original()
    if self.config.mtp_before_final_norm or self.config.enable_mhc:  # Or they read the streams.
        predict_before_final_norms(self)

"""Gated delta nets in place of attention, as in Qwen3-Next and Qwen3.5."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.models import spellings

feature = Feature("delta-net", retire="Megatron has local layers of this kind.")

SPEC = ["mindspeed_adapter.specs.llama_spec", "layer_spec"]
SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")

feature.flag(
    "--linear-attention-freq",
    "Every Nth layer has attention and the others a delta net, or a list has 1 for a delta net.",
)
feature.flag(
    "--full-attention-interval",
    "`--linear-attention-freq` with `--attention-output-gate`. The `--mamba-d-conv` and "
    "`--mamba-chunk-size` of MindSpeed-LLM's scripts then reach the delta nets.",
    status="alias",
    type=int,
)
feature.flag(
    "--linear-chunk-size",
    "Tokens in a chunk of the delta rule.",
    config="model",
    type=int,
    default=64,
)
feature.toggle(
    "--use-gated-attention",
    "slime's name for `--attention-output-gate`.",
    status="alias",
    dest="attention_output_gate",
)
for _name, _note in {
    "--no-enable-linear-qkv": "Queries, gates, keys and values are always one parameter.",
    "--use-triton-gdn": "The delta rule has one implementation.",
    "--rmsnorm-weight-in-fp32": "A norm always adds its 1 in fp32.",
}.items():
    feature.toggle(_name, _note, status="no-effect")


@feature.translate
def translate_delta(args: Namespace) -> None:
    spellings.translate_delta(args)
    if args.full_attention_interval and "--mamba-chunk-size" in getattr(args, "typed_flags", ()):
        args.linear_chunk_size = args.mamba_chunk_size
    if args.linear_attention_freq:
        args.spec = args.spec or SPEC


@feature.check_config
def check_delta(config: Any) -> Iterator[str]:
    if not (pattern := config.linear_attention_freq) or config.experimental_attention_variant:
        return
    if pattern < 0 if isinstance(pattern, int) else len(pattern) != config.num_layers:
        yield f"--linear-attention-freq is positive, or lists all {config.num_layers} layers."
    names = [f"linear_{name}" for name in (*SIZES, "chunk_size")]
    if low := [flag_of(name) for name in names if getattr(config, name) < 1]:
        yield f"{', '.join(low)} must be at least 1."
        return
    keys, tp = config.linear_num_key_heads, config.tensor_model_parallel_size
    if config.linear_num_value_heads % keys:
        yield f"--linear-num-value-heads must be a multiple of --linear-num-key-heads {keys}."
    if keys % tp:
        yield f"--tensor-model-parallel-size {tp} must divide --linear-num-key-heads {keys}."
    if config.reset_attention_mask and not config.use_flash_attn:
        yield "A delta net finds documents as flash attention does. Remove --no-use-flash-attn."
    if config.is_hybrid_model:
        yield "A Mamba stack has no delta nets. Remove --linear-attention-freq."


@feature.check
def check_spec(args: Namespace) -> Iterator[str]:
    if args.linear_attention_freq and args.spec[0].partition(".")[0] in ("local", "megatron"):
        yield "Megatron's own specs have no delta nets here. Remove --spec."

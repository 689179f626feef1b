"""Mamba2, and hybrids of it with attention and MLP layers."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping
from itertools import batched
from typing import Any

from megatron.training.argument_utils import hybrid_config_from_args

from mindspeed_adapter.features import WITHOUT_TE
from mindspeed_adapter.layers.hybrid_stack import STACK, check_stack, num_heads
from mindspeed_adapter.messages import drop_records, logger
from mindspeed_adapter.models import converters, decoder
from mindspeed_adapter.models.family import Converter, Family, register
from mindspeed_adapter.models.weights import WeightMapping, sectioned, vocabulary
from mindspeed_adapter.parallel.algorithms import MAMBA_ALGO

SPEC = ["mindspeed_adapter.specs.mamba_spec", "layer_spec"]
UPSTREAM_SPECS = (
    ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"],
    ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"],
)

layer_spec = STACK


def _translate(args: Namespace) -> None:
    if args.spec is None or (args.spec in UPSTREAM_SPECS and WITHOUT_TE.holds()):
        args.spec = SPEC
    if args.spec != SPEC:
        return
    args.is_hybrid_model = True
    if args.mamba_expand is None:
        args.mamba_expand = 1 if getattr(args, "has_mindspeed_spec", False) else 2
    if args.context_parallel_size > 1 and args.context_parallel_algo is None:
        args.context_parallel_algo = MAMBA_ALGO
    if not args.hybrid_layer_pattern:  # Upstream refuses the two together.
        args.hybrid_layer_pattern, args.hybrid_override_pattern = args.hybrid_override_pattern, None
    if not args.hybrid_layer_pattern and args.num_layers:
        args.hybrid_layer_pattern = "M" * args.num_layers
        # It would ask for | in a pattern that the user did not write.
        drop_records("megatron.core.models.hybrid.hybrid_layer_allocation", "DEPRECATION: Using")
    if args.hybrid_layer_pattern:
        _split_into_stages(args)
    # Without attention, Megatron insists on these and reads neither.
    if "*" not in (args.hybrid_layer_pattern or ""):
        args.num_attention_heads = args.num_attention_heads or max(1, num_heads(args))
        args.kv_channels = args.kv_channels or args.mamba_head_dim
    if args.position_embedding_type == "none":
        args.max_position_embeddings = args.max_position_embeddings or args.seq_length


def _virtual_stages(args: Namespace, layers: int) -> int:
    """How many stages the flags ask for in all. 0 if they ask for no virtual ones."""
    if each := args.num_layers_per_virtual_pipeline_stage:
        return layers // each if layers % each == 0 else layers + 1
    return (args.num_virtual_stages_per_pipeline_rank or 0) * args.pipeline_model_parallel_size


def _split_into_stages(args: Namespace) -> None:
    """A hybrid model takes its virtual stages from the pattern alone.

    `--use-checkpoint-args` restores the pattern with the stages of the run that saved it.
    """
    layers = args.hybrid_layer_pattern.replace("|", "")
    stages = _virtual_stages(args, len(layers))
    if stages > 0 and len(layers) % stages == 0:
        args.num_layers_per_virtual_pipeline_stage = None
        args.num_virtual_stages_per_pipeline_rank = None
        pieces = batched(layers, len(layers) // stages)
        args.hybrid_layer_pattern = "|".join(map("".join, pieces))
    elif args.pipeline_model_parallel_size == 1:
        args.hybrid_layer_pattern = layers


def _check(args: Namespace) -> Iterator[str]:
    pattern = args.hybrid_layer_pattern or args.hybrid_override_pattern or ""
    if args.empty_slots or args.num_layer_list or hasattr(args, "stage_sizes"):
        yield "--noop-layers and --num-layer-list are for GPT models. Put | in the pattern instead."
    if args.swap_attention and "*" not in pattern:
        yield "--swap-attention would have no effect: the stack has no attention. Remove it."
    if args.swap_attention and args.recompute_num_layers and args.recompute_granularity is None:
        yield (
            "--swap-attention cannot choose the MLPs of a Mamba stack to recompute. Remove "
            "--recompute-num-layers, or add --recompute-granularity full."
        )
    if args.spec != SPEC:
        if args.spec[0].startswith("mindspeed_adapter."):
            yield f"A layer pattern needs --spec {' '.join(SPEC)}, or no --spec."
        return
    if _virtual_stages(args, layers := len(pattern.replace("|", ""))):
        yield f"{layers} layers do not divide into the virtual stages. Change one or the other."
    if args.position_embedding_type not in ("none", "rope", "learned_absolute"):
        yield "A hybrid model's --position-embedding-type is none, rope or learned_absolute."
    yield from check_stack(args, pattern)
    if args.num_experts and (args.moe_layer_freq != 1 or (args.first_k_dense_replace or 0) > 0):
        yield (
            "The pattern says which layers have experts. Remove --moe-layer-freq and "
            "--first-k-dense-replace."
        )
    if args.rope_scaling_type or args.use_rope_scaling:
        yield "Megatron's hybrid model has no RoPE scaling. Remove the --rope-scaling flags."
    if args.reset_attention_mask and not args.use_flash_attn:
        yield "Mamba finds documents as flash attention does. Remove --no-use-flash-attn."
    is_uneven = args.decoder_first_pipeline_num_layers or args.decoder_last_pipeline_num_layers
    stages = max(1, args.pipeline_model_parallel_size)
    if layers % stages and not (is_uneven or "|" in pattern):
        yield (
            f"{layers} layers do not divide among --pipeline-model-parallel-size {stages}. "
            "Change --num-layers, or mark the stages with | in --hybrid-layer-pattern."
        )


def _uncounted_flops(args: Namespace) -> int:
    """Megatron takes a layer's inner width to be twice the hidden size."""
    heads, width, hidden = num_heads(args), args.mamba_head_dim, args.hidden_size
    counted_heads = args.mamba_num_heads or 2 * hidden // width
    # For each inner channel: three projections (z, x and out), and upstream's count for the scan.
    channels = (heads * width - 2 * hidden) * (6 * hidden + 7 * args.mamba_state_dim)
    layers = args.hybrid_layer_pattern.count("M") if args.spec == SPEC else 0
    return layers * (channels + 2 * hidden * (heads - counted_heads))


def weights(args: Namespace, others: Mapping[str, decoder.Part] = {}) -> Iterator[WeightMapping]:
    """`others` are the weights of the pattern's other symbols."""
    embedding, *output = vocabulary(args, "backbone.embeddings.weight")
    yield embedding
    for layer, symbol in enumerate(args.hybrid_layer_pattern or "M" * args.num_layers):
        for weight in others.get(symbol, _layer)(args):
            yield weight.within(f"decoder.layers.{layer}", f"backbone.layers.{layer}")
    yield decoder.norm("decoder.final_norm.weight", "backbone.norm_f", args.hidden_size)
    yield from output


def _layer(args: Namespace) -> Iterator[WeightMapping]:
    hidden, heads = args.hidden_size, args.mamba_num_heads
    inner, state = heads * args.mamba_head_dim, args.mamba_num_groups * args.mamba_state_dim

    def joined(name: str, rows: dict[str, int], *rest: int) -> WeightMapping:
        return sectioned(name, {name: (sum(rows.values()), *rest)}, rows)

    convolved = {"x": inner, "B": state, "C": state}
    yield WeightMapping("mixer.in_proj.layer_norm_weight", {"norm.weight": (hidden,)})
    yield joined("mixer.in_proj.weight", {"z": inner, **convolved, "dt": heads}, hidden)
    yield joined("mixer.conv1d.weight", convolved, 1, args.mamba_d_conv)
    yield joined("mixer.conv1d.bias", convolved)
    for name, size in {"dt_bias": heads, "A_log": heads, "D": heads, "norm.weight": inner}.items():
        yield WeightMapping(f"mixer.{name}", {f"mixer.{name}": (size,)}, 0)
    yield WeightMapping(
        "mixer.out_proj.weight", {"mixer.out_proj.weight": (hidden, inner)}, 1, peft_adapts=False
    )


def _epsilon_from_hf(config: Any) -> dict[str, Any]:
    converters.require("time_step_limit", tuple(config.time_step_limit), (0, math.inf), (0, 1e308))
    return {"mamba_norm_epsilon": config.layer_norm_epsilon}


def _use_one_epsilon(args: Namespace) -> None:
    if args.mamba_norm_epsilon != args.layernorm_epsilon:
        logger.warning(
            f"transformers' Mamba2 has one epsilon. The gated norms keep their "
            f"{args.mamba_norm_epsilon:g}, and the others take it in place of "
            f"{args.layernorm_epsilon:g}, so its logits differ slightly."
        )
        args.layernorm_epsilon = args.mamba_norm_epsilon


def _notices(config: dict, args: Namespace) -> Iterator[str]:
    is_half = getattr(args, "bf16", False) or getattr(args, "fp16", False)
    if is_half and config.get("residual_in_fp32", True) and not args.fp32_residual_connection:
        yield "the model sums its residuals in fp32. --fp32-residual-connection does that here."


MIXER = (
    *(converters.TIED, Converter(_epsilon_from_hf, lambda _: {})),
    *(converters.only("use_bias", False), converters.only("use_conv_bias", True)),
)
MAMBA2 = register(
    Family(
        model_type="mamba2",
        architecture="Mamba2ForCausalLM",
        spec=SPEC[0],
        config_mapping={
            "num_layers": "num_hidden_layers",
            "hidden_size": "hidden_size",
            "vocab_size": "vocab_size",
            "layernorm_epsilon": "layer_norm_epsilon",
            "mamba_chunk_size": "chunk_size",
            "mamba_d_conv": "conv_kernel",
            "mamba_expand": "expand",
            "mamba_head_dim": "head_dim",
            "mamba_num_groups": "n_groups",
            "mamba_num_heads": "num_heads",
            "mamba_state_dim": "state_size",
        },
        fixed={
            "is_hybrid_model": True,
            "normalization": "RMSNorm",
            "position_embedding_type": "none",
        },
        converters=(*MIXER, converters.SILU),
        weights=weights,
        model_config=hybrid_config_from_args,
        uncounted_flops=_uncounted_flops,
        translate=_translate,
        check=_check,
        notices=_notices,
        engine_entries=lambda args: {
            "intermediate_size": args.mamba_num_heads * args.mamba_head_dim,
            "rms_norm": True,
        },
        before_export=_use_one_epsilon,
        # Megatron takes a checkpoint with no pattern for a GPT's, and compares the heads.
        imported_args=lambda args: {
            "hybrid_layer_pattern": "M" * args.num_layers,
            "num_attention_heads": args.mamba_num_heads,
        },
        extra_states=("output_layer",),
        mindspeed_specs=("mamba_spec",),
    )
)

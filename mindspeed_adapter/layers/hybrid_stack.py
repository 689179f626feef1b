"""A stack of Mamba, attention, MLP and expert layers, built without Transformer Engine."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid import hybrid_block
from megatron.core.ssm.mamba_layer import MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp
from megatron.core.transformer.moe import moe_layer

from mindspeed_adapter.layers.mamba import MambaLayer, MambaMixer
from mindspeed_adapter.layers.norm import Norm
from mindspeed_adapter.layers.provider import layer_submodules
from mindspeed_adapter.layers.te.linear import TELinear
from mindspeed_adapter.layers.token_layout import forget_cu_seqlens
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.parallel.algorithms import ALGO, MAMBA_ALGO, check_degree
from mindspeed_adapter.patching.swap import swapped


class HybridStack(hybrid_block.HybridStack):
    """Its layers depend on the config, which a spec object cannot see."""

    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        layers = _layers(config)
        layers.final_norm = Norm  # Where a release has no such slot, it builds a `TENorm`.
        # Experts ask for Transformer Engine before they make their latent projections.
        with (
            swapped(hybrid_block, TENorm=Norm),
            swapped(moe_layer, HAVE_TE=True, TELinear=_latent),
        ):
            super().__init__(config, layers, **options)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forget_cu_seqlens()
        return super().forward(*args, **kwargs)


def _latent(*sizes: int, gtp_replica_group: Any = None, **options: Any) -> TELinear:
    """That group is read only where weights are rematerialised, which `TELinear` refuses."""
    return TELinear(*sizes, **options)


def _layers(config: TransformerConfig) -> hybrid_block.HybridStackSubmodules:
    mamba = MambaLayerSubmodules(
        norm=Norm,
        mixer=ModuleSpec(
            MambaMixer, submodules=MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
        ),
        mamba_bda=get_bias_dropout_add,
        # Upstream fuses this norm into the projection, and stores it there.
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    both = layer_submodules(None, False, config.qk_layernorm, config.qk_l2_norm, False)
    attention = replace(both, pre_mlp_layernorm=IdentityOp, mlp=IdentityOp, mlp_bda=IdentityFuncOp)
    mlp = replace(
        both, input_layernorm=IdentityOp, self_attention=IdentityOp, self_attn_bda=IdentityFuncOp
    )
    experts = replace(
        mlp, mlp=layer_submodules(1, *[False] * 4).mlp, sharded_state_dict_keys_map={}
    )
    return hybrid_block.HybridStackSubmodules(
        moe_layer=ModuleSpec(TransformerLayer, submodules=experts),
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp),
    )


STACK = ModuleSpec(HybridStack)


def num_heads(settings: Any) -> int:
    inner = (settings.mamba_expand or 2) * (settings.hidden_size or 0)
    return settings.mamba_num_heads or inner // max(1, settings.mamba_head_dim)


def check_stack(settings: Any, pattern: str) -> Iterator[str]:
    """`settings` is the arguments, or a config."""
    if others := sorted(set(pattern) - set("M*-E|")):
        yield f"--hybrid-layer-pattern has {' '.join(others)}. The adapter builds M, *, - and E."
    if settings.mtp_num_layers or settings.multi_latent_attention:
        yield "A Mamba stack has no multi-token prediction or MLA. Remove their flags."
    if ("E" in pattern) != any(map(vars(settings).get, ("num_experts", "num_moe_experts"))):
        yield "An E in --hybrid-layer-pattern and --num-experts need each other. Give both."
    if getattr(settings, "mamba_training_ssm_states_dtype", None):
        yield (
            "--mamba-training-ssm-states-dtype is not supported: states are always summed in fp32."
        )
    switches = ("recompute_norm", "recompute_activation_function", "moe_zero_memory")
    is_counted = any(getattr(settings, f"{x}_num_layers") is not None for x in switches)
    has_chunks = getattr(settings, "virtual_pipeline_model_parallel_size", None)
    if is_counted or (has_chunks and settings.enable_recompute_layers_per_pp_rank):
        yield (
            "--moe-zero-memory-num-layers, --enable-recompute-layers-per-pp-rank and "
            "--recompute-*-num-layers cannot count a Mamba stack's layers. Remove them."
        )
    cp, tp = settings.context_parallel_size, max(1, settings.tensor_model_parallel_size)
    if cp > 1 and settings.context_parallel_algo != MAMBA_ALGO:
        yield f"A scan needs each rank's tokens in one slice. Pass {ALGO} {MAMBA_ALGO}."
    elif cp > 1 and "*" in pattern and settings.num_attention_heads:
        yield from check_degree(settings, cp)
    sizes = ("chunk_size", "d_conv", "expand", "head_dim", "num_groups", "num_heads", "state_dim")
    dests = (f"mamba_{size}" for size in sizes)
    small = [dest for dest in dests if (value := getattr(settings, dest)) is not None and value < 1]
    yield from (f"{flag_of(dest)} must be at least 1." for dest in small)
    if small or not settings.hidden_size or "M" not in pattern:
        return
    groups, inner = settings.mamba_num_groups, (settings.mamba_expand or 2) * settings.hidden_size
    if not settings.mamba_num_heads and inner % settings.mamba_head_dim:
        yield (
            f"--mamba-head-dim {settings.mamba_head_dim} does not divide the inner width {inner}, "
            "which is --mamba-expand x --hidden-size. Change one of them."
        )
    elif num_heads(settings) % groups:
        yield (
            f"--mamba-num-groups {groups} does not divide the {num_heads(settings)} heads. Change "
            "it."
        )
    if groups % tp:
        yield (
            f"--mamba-num-groups {groups} is not a multiple of --tensor-model-parallel-size {tp}, "
            "and each rank needs whole groups. Use context or pipeline parallelism instead."
        )

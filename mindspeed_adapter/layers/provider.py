"""The modules that specs take their linears, norms, attention and experts from."""

from collections.abc import Callable
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt.gpt_layer_specs import get_mlp_module_spec_for_backend
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.torch_norm import L2Norm

from mindspeed_adapter.indexers import index_pattern
from mindspeed_adapter.layers.attention import CoreAttention
from mindspeed_adapter.layers.compressed_attention import CompressedAttention
from mindspeed_adapter.layers.delta_net import GatedDeltaNet
from mindspeed_adapter.layers.experts import GroupedExperts
from mindspeed_adapter.layers.hyper_connections import HyperLayer
from mindspeed_adapter.layers.mla import MLASelfAttention
from mindspeed_adapter.layers.norm import Norm
from mindspeed_adapter.layers.sparse_mla import SparseMLA


class SpecProvider(LocalSpecProvider):
    """Its linears are Megatron's local ones."""

    def layer_norm(self, *args: Any, **kwargs: Any) -> type:
        return Norm

    def core_attention(self) -> type:
        return CoreAttention

    def grouped_mlp_modules(self, moe_use_grouped_gemm: bool) -> Callable:
        def build(num_local_experts: int, config: Any, **options: Any) -> Any:
            if moe_use_grouped_gemm or config.moe_grouped_gemm:
                return GroupedExperts(num_local_experts, config, **options)
            linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
            return SequentialMLP(num_local_experts, config, linears, **options)

        return build


def layer_submodules(
    num_experts: int | None, is_grouped: bool, has_qk_norm: bool, has_l2_norm: bool, is_mla: bool
) -> TransformerLayerSubmodules:
    """Norms are stored as Transformer Engine's are, which fuses each into the next linear."""
    provider = SpecProvider()
    column, norm = provider.column_parallel_linear(), provider.layer_norm()
    qk_norm = L2Norm if has_l2_norm else norm if has_qk_norm else IdentityOp
    parts = {"core_attention": provider.core_attention(), "q_layernorm": qk_norm}
    parts["linear_proj"] = provider.row_parallel_linear()
    if is_mla:
        parts |= dict.fromkeys(("linear_q_proj", "linear_q_up_proj", "linear_kv_up_proj"), column)
        submodules = MLASelfAttentionSubmodules(kv_layernorm=qk_norm, **parts)
        fused = {
            f"self_attention.{x}_layernorm": f"self_attention.linear_{x}_up_proj"
            for x in ("q", "kv")
        }
    else:
        submodules = SelfAttentionSubmodules(linear_qkv=column, k_layernorm=qk_norm, **parts)
        fused = {"input_layernorm": "self_attention.linear_qkv"}
    if not num_experts:  # A router reads this norm too.
        fused["pre_mlp_layernorm"] = "mlp.linear_fc1"
    attention = MLASelfAttention if is_mla else SelfAttention
    return TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=ModuleSpec(attention, {"attn_mask_type": AttnMaskType.causal}, submodules),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=norm,
        mlp=get_mlp_module_spec_for_backend(provider, num_experts, is_grouped),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={f"{a}.": f"{b}.layer_norm_" for a, b in fused.items()},
    )


def transformer_layer(
    config: Any, layer_number: int | None, module: type = TransformerLayer
) -> ModuleSpec:
    """Attention, then experts or a dense MLP, as the config says for this layer.

    A prediction layer has no number. It has the last layer's MLP.
    """
    assert config.experimental_attention_variant is None, "Remove --spec, for upstream's variants."
    pattern, index = config.moe_layer_freq, (layer_number or config.num_layers) - 1
    is_moe = pattern[index] if isinstance(pattern, list) else index % pattern == 0
    attention = (config.qk_layernorm, config.qk_l2_norm, config.multi_latent_attention)
    experts = config.num_moe_experts if is_moe else None
    submodules = layer_submodules(experts, False, *attention)
    kinds, own = config.linear_attention_freq, submodules.self_attention
    if (
        layer_number
        and kinds
        and (kinds[index] if isinstance(kinds, list) else layer_number % kinds)
    ):
        submodules.self_attention = ModuleSpec(GatedDeltaNet)
        submodules.sharded_state_dict_keys_map["input_layernorm."] = (
            "self_attention.in_proj.layer_norm_"
        )
    elif config.kv_compress:
        ratio = config.compress_ratios[index] if layer_number else 0
        submodules.self_attention = ModuleSpec(CompressedAttention, own.params | {"ratio": ratio})
        is_hashed = bool(layer_number) and index < config.n_hash_layers
        return ModuleSpec(HyperLayer, {"is_hashed": is_hashed}, submodules)
    elif config.enable_dsa_indexer:
        letters = index_pattern(config) if layer_number else ""
        is_taken = letters[index : index + 1] == "S"
        own.module = SparseMLA
        own.params["chooser"] = letters.rindex("F", 0, index) + 1 if is_taken else None
        own.params["is_shared"] = letters[index + 1 : index + 2] == "S"
    return ModuleSpec(module, submodules=submodules)

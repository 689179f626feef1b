"""Mamba2 and hybrid stacks, without `mamba_ssm`, `causal_conv1d` or Transformer Engine."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.errors import raise_problems
from mindspeed_adapter.features import WITHOUT_TE, Feature
from mindspeed_adapter.parallel.algorithms import MAMBA_ALGO

feature = Feature("mamba")

MODEL = "megatron.core.models.hybrid.hybrid_model:HybridModel"

feature.flag(
    "--mamba-chunk-size", "Tokens in a chunk of the scan.", config="model", type=int, default=256
)
feature.flag("--mamba-d-conv", "The convolution's width.", config="model", type=int, default=4)
feature.flag(
    "--mamba-expand",
    "The inner width over the hidden size, unless `--mamba-num-heads` is given. By default 2, "
    "as upstream, and 1 under MindSpeed-LLM's name for the spec, as there.",
    config="model",
    type=int,
)
feature.flag(
    "--mamba-norm-epsilon",
    "The gated norm's epsilon. Upstream and MindSpeed fix it at 1e-5, whatever `--norm-epsilon`.",
    config="model",
    type=float,
    default=1e-5,
)
feature.flag(
    "--hybrid-layer-pattern",
    "`M` (Mamba), `*` (attention), `-` (MLP), `E` (experts), and `|` between stages. By "
    "default, all `M`.",
)
feature.flag("--disable-mamba-mem-eff-path", "There is one path.", status="no-effect")
feature.flag(
    "--mamba-training-ssm-states-dtype", "States are always summed in fp32.", status="refused"
)


@feature.wrap(
    f"{MODEL}.__init__",
    "Its default layers need CUDA, with no pattern it builds none, and its rotary angles are never "
    "interleaved, even where attention rotates that way.",
    retire="Megatron has local hybrid layers.",
)
def build_local_stack(
    original: Callable,
    self: Any,
    config: Any,
    hybrid_stack_spec: Any,
    hybrid_layer_pattern: str | None,
    hybrid_override_pattern: str | None,
    hybrid_attention_ratio: float | None,
    hybrid_mlp_ratio: float | None,
    hybrid_layer_config_list: list | None = None,
) -> None:
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as upstreams

    from mindspeed_adapter.layers.hybrid_stack import STACK, check_stack

    is_default = hybrid_stack_spec is None or hybrid_stack_spec is upstreams
    spec = STACK if is_default and WITHOUT_TE.holds() else hybrid_stack_spec
    if spec == STACK:
        pattern = hybrid_layer_pattern or hybrid_override_pattern
        if not (pattern or hybrid_attention_ratio or hybrid_mlp_ratio or hybrid_layer_config_list):
            pattern = hybrid_layer_pattern = "M" * config.num_layers
        config.context_parallel_algo = config.context_parallel_algo or MAMBA_ALGO
        raise_problems(
            list(check_stack(config, pattern or "M*-" + "E" * bool(config.num_moe_experts)))
        )
    original(hybrid_stack_spec=spec, hybrid_layer_pattern=hybrid_layer_pattern)
    if hasattr(self, "rotary_pos_emb"):
        self.rotary_pos_emb.rotary_interleaved = self.config.rotary_interleaved

"""Routed experts on grouped GEMM."""

from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.patches.feature import Feature

feature = Feature("experts")

feature.flag(
    "--moe-grouped-gemm",
    "One grouped product for all of a rank's experts. The parameters and checkpoints stay those "
    "of sequential experts.",
)
feature.flag(
    "--gemm-gradient-accumulation-fusion",
    "Add the experts' weight gradients straight into the main gradient.",
    config="model",
    action="store_true",
)


@feature.check
@feature.check_config
def check_grouped(settings: Any) -> Iterator[str]:
    if settings.gemm_gradient_accumulation_fusion and not settings.moe_grouped_gemm:
        yield "--gemm-gradient-accumulation-fusion needs --moe-grouped-gemm. Add it."


@feature.wrap(
    "megatron.core.models.backends:LocalSpecProvider.grouped_mlp_modules",
    "Its experts run one after another, whatever --moe-grouped-gemm says.",
    retire="The local backend has grouped experts.",
)
def grouped_experts(original: Callable, self: Any, moe_use_grouped_gemm: bool) -> Callable:
    sequential = original(self, moe_use_grouped_gemm)

    def build(num_local_experts: int, config: Any, **options: Any) -> Any:
        from mindspeed_adapter.layers.experts import GroupedExperts

        is_grouped = moe_use_grouped_gemm or config.moe_grouped_gemm
        return (GroupedExperts if is_grouped else sequential)(num_local_experts, config, **options)

    return build

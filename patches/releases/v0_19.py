"""Megatron 0.19."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

from mindspeed_adapter.features import OFF_CUDA, WITHOUT_TE, Feature
from mindspeed_adapter.patches.model.scales import ATTENTION_CAP
from mindspeed_adapter.patches.platform.megatron_calls import CUDA_TYPES, report_cuda_types
from mindspeed_adapter.patching.patch import Releases
from mindspeed_adapter.patching.swap import swapped

TESTED = ("0.19.0", "0.19.2")  # 0.19.1 is not on PyPI.
MOVED: dict[str, list[str]] = {}
LEFT_TO_MEGATRON = ""
RETIRE = "0.19 is dropped."

platform = Feature("platform-0.19", Releases(before="0.20"), RETIRE, is_stock=True)
feature = Feature("megatron-0.19", Releases(before="0.20"), RETIRE)
feature.flag("--attn-logit-softcapping", ATTENTION_CAP, config="model", type=float)


@feature.check_config
def check_attention_can_cap(config: Any) -> Iterator[str]:
    from mindspeed_adapter.layers.attention import is_flash

    if config.attn_logit_softcapping and not (is_flash(config) and WITHOUT_TE.holds()):
        yield "Only flash attention has --attn-logit-softcapping here. Use it, or Megatron 0.20."


def start(args: Namespace, config: Any) -> dict[str, Any]:
    return {}  # Parsing has set the globals.


platform.wrap(
    "megatron.core.optimizer.clip_grads:clip_grad_by_total_norm_fp32",
    CUDA_TYPES,
    when=OFF_CUDA,
)(report_cuda_types)


@feature.wrap(
    "megatron.core.optimizer.distrib_optimizer:"
    "DistributedOptimizer.sharded_param_state_fully_reshardable",
    "It gathers the buckets without their padding, and then splits them at padded offsets. With "
    "several buckets, it saves main params and moments shifted against their parameters.",
)
def split_at_unpadded_offsets(original: Callable, self: Any) -> Any:
    with ExitStack() as stack:
        for buffer in self.buffers:
            starts = accumulate((bucket.numel_unpadded for bucket in buffer.buckets), initial=0)
            gaps = [b.offset - start for b, start in zip(buffer.buckets, starts, strict=False)]
            unpadded = {
                param: (start - gaps[bucket], end - gaps[bucket], bucket)
                for param, (start, end, bucket) in buffer.param_index_map.items()
            }
            stack.enter_context(swapped(buffer, param_index_map=unpadded))
        return original()


@feature.wrap(
    "megatron.core.transformer.dot_product_attention:DotProductAttention.__init__",
    "It does not mark attention sinks as split by head, so the norm leaves out other ranks' heads.",
)
def mark_sinks(original: Callable, self: Any) -> None:
    from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

    original()
    if self.config.softmax_type == "learnable":
        set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)


@feature.wrap(
    "megatron.training.datasets.sft_dataset:SFTDataset.__getitem__",
    "It pads conversations for context parallelism, which changes what fits in a sample.",
    when=WITHOUT_TE,
)
def leave_conversations_unpadded(original: Callable, self: Any) -> Any:
    with swapped(self.config, context_parallel_size=1):
        return original()

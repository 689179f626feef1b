"""Weight gradients that are summed in fp32 inside their matmuls."""

from collections.abc import Callable
from typing import Any

from mindspeed_adapter.features import WITHOUT_TE_OR_APEX, Feature
from mindspeed_adapter.patching.swap import swapped

feature = Feature("linear", retire="Megatron accumulates inside the matmul without Apex.")

LAYERS = "megatron.core.tensor_parallel.layers"

feature.flag(
    "--no-gradient-accumulation-fusion",
    "Compute each weight's gradient by itself, and then add it to the main gradient.",
)
feature.toggle(
    "--gemm-gradient-accumulation-fusion",
    "Accumulate inside the matmuls, as by default, whatever the flag above says.",
    config="model",
)
feature.flag(
    "--gradient-accumulation-kernel",
    "The NPU kernel that accumulates. `auto` is `addmm` on an A5, and `grouped` on the others. "
    "`selftest --time` says which is faster.",
    config="model",
    choices=("auto", "grouped", "addmm"),
    default="auto",
)


@feature.wrap(
    "megatron.core.distributed.distributed_data_parallel:"
    "DistributedDataParallel._make_backward_post_hook",
    "It wants a stand-in gradient from autograd, and then drops any real one that comes with it.",
)
def accumulate_in_matmuls(original: Callable, self: Any, param: Any) -> Callable:
    from mindspeed_adapter.ops.linear import wait_for_accumulation

    hook = original()
    if not (getattr(self.config, "gemm_gradient_accumulation_fusion", False) and param.dim() == 2):
        return hook
    param.accumulation_kernel = self.config.gradient_accumulation_kernel

    def with_any_gradient(*unused: Any) -> None:
        wait_for_accumulation(param)
        if param.grad is not None or not self.ddp_config.overlap_grad_reduce:
            return hook()
        param.grad = param.detach()  # It is never read.
        vars(param).setdefault("zero_out_wgrad", False)
        with swapped(param, grad_added_to_main_grad=True, zero_out_wgrad=False):
            hook()

    return with_any_gradient


@feature.wrap(
    f"{LAYERS}:linear_with_grad_accumulation_and_async_allreduce",
    "It accumulates only with Apex's CUDA kernel.",
    when=WITHOUT_TE_OR_APEX,
)
def multiply_and_accumulate(
    original: Callable,
    input: Any,
    weight: Any,
    bias: Any,
    gradient_accumulation_fusion: bool,
    allreduce_dgrad: bool,
    sequence_parallel: bool,
    tp_group: Any,
    grad_output_buffer: Any,
    wgrad_deferral_limit: Any,
    output_dtype: Any = None,
) -> Any:
    """The weight itself says whether it accumulates. The limit counts only with the buffer."""
    from mindspeed_adapter.layers.overlapped_linear import whole_product
    from mindspeed_adapter.ops.linear import accumulates

    is_plain = grad_output_buffer is None and output_dtype in (None, input.dtype)
    if not (is_plain and accumulates(weight)):
        return original()
    return whole_product(input, weight, bias, allreduce_dgrad, sequence_parallel, tp_group)


@feature.wrap(
    f"{LAYERS}:VocabParallelEmbedding.forward",
    "Its boolean indexing waits for the device, and its gradient is as large as the table.",
)
def embed_without_waits(original: Callable, self: Any, input_: Any) -> Any:
    from mindspeed_adapter.layers.embedding import embed

    return original() if self.deterministic_mode else embed(self, input_)

"""Megatron's tensor-parallel linear layers, and their adapters, on the overlapped matmuls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel as tp
from megatron.core.utils import get_tensor_model_parallel_group_if_none
from torch import Tensor

from mindspeed_adapter.layers.mxfp8 import recipe_of
from mindspeed_adapter.ops import linear as ops
from mindspeed_adapter.ops.mxfp8 import Recipe
from mindspeed_adapter.parallel.overlapped_linear import Link, column_product, row_product

CHUNKS = 4


def whole_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reduces: bool,
    gathers: bool,
    group: Any,
    recipe: Recipe | None = None,
) -> Tensor:
    """Megatron's linear function, for a weight that is quantised or accumulates its gradient."""
    if reduces or gathers:
        link = Link(get_tensor_model_parallel_group_if_none(group), gathers, 1, recipe=recipe)
        (out,) = column_product(x, weight, link)
    else:
        out = ops.linear(x, weight, recipe)
    return out if bias is None else out + bias


def column(linear: Any, input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
    """Stands for `ColumnParallelLinear._forward_impl`."""
    (out,) = column_product(input, weight, _link(linear))
    out = _add_adapter(linear, input, out)
    return out if bias is None else out + bias


def column_by_block(
    linear: Any, widths: Sequence[int], input: Tensor, weight: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    """The same for a layer with no bias or adapter, as one matmul for each block of a head."""
    return column_product(input, weight, _link(linear), widths)


def row(linear: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """Stands for `RowParallelLinear.forward`."""
    out = _add_adapter(linear, x, row_product(x, linear.weight, _link(linear)))
    if linear.skip_bias_add or linear.bias is None:
        return out, linear.bias
    return out + linear.bias, None


def _link(linear: Any) -> Link:
    config = linear.config
    is_overlapped = config.use_ascend_coc or config.use_ascend_mc2
    chunks = (config.coc_parallel_num or CHUNKS) if is_overlapped else 1
    group, recipe = linear.tp_group, recipe_of(linear)
    return Link(group, linear.sequence_parallel, chunks, config.use_ascend_mc2, recipe)


def _add_adapter(linear: Any, x: Tensor, out: Tensor) -> Tensor:
    """LoRA's collective stands between its factors, where a token has only r channels."""
    if not hasattr(linear, "lora_A"):
        return out
    is_column = linear.lora_sharded == "lora_B"
    if linear.sequence_parallel:
        A, B = linear.factors()
        gather = tp.gather_from_sequence_parallel_region
        join = gather if is_column else tp.reduce_scatter_to_sequence_parallel_region
    else:  # Every rank has every token there, so it gets the whole factor's whole gradient.
        A, B = linear.lora_A, linear.lora_B
        share = tp.copy_to_tensor_model_parallel_region
        join = share if is_column else tp.reduce_from_tensor_model_parallel_region
    low = join(F.linear(x, A), group=linear.tp_group).flatten(0, -2)
    return torch.addmm(out.flatten(0, -2), low, B.T, alpha=linear.lora_scale).view_as(out)

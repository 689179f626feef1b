"""torch_npu's kernels that join a matmul with an all-gather or a reduce-scatter."""

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_adapter.ops.dispatch import use_kernel
from mindspeed_adapter.platforms import npu


def is_usable(rows: Tensor, matrix: object, ranks: int) -> bool:
    """rows: [M, K]. An A2 also takes only one group a model, and only the dense layers ask."""
    most = 8 if rows.device.type == "npu" and npu.chip() == "A2" else 32
    limits = {
        "fp16 or bf16": rows.element_size() == 2,
        "operands that are not MXFP8": isinstance(matrix, Tensor),
        "an inner width from 256 to 65534": 256 <= rows.shape[1] < 65535,
        f"a power of two of at most {most} ranks": ranks in (2, 4, 8, 16, 32) and ranks <= most,
    }
    return use_kernel("MC2", rows, limits)


def gather_and_multiply(
    rows: Tensor, matrix: Tensor, group: dist.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """rows: [M, K]. matrix: [K, N]. Returns the product [ranks * M, N], and all ranks' rows."""
    kernel = torch.ops.npu.npu_all_gather_base_mm
    return kernel(rows.contiguous(), matrix, _name(group, rows), group.size(), gather_output=True)


def multiply_and_scatter(rows: Tensor, matrix: Tensor, group: dist.ProcessGroup) -> Tensor:
    """rows: [M, K]. matrix: [K, N]. Returns this rank's part of the sum, [M / ranks, N]."""
    kernel = torch.ops.npu.npu_mm_reduce_scatter_base
    return kernel(rows.contiguous(), matrix, _name(group, rows), group.size())


def _name(group: dist.ProcessGroup, like: Tensor) -> str:
    backend = group._get_backend(like.device)
    return backend.get_hccl_comm_name(dist.get_rank())  # type: ignore[attr-defined]

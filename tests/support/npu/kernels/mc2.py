"""A matmul and a collective in one kernel. `hcom` is the number of the lane's communicator."""

import torch

from tests.support.npu.kernels.registry import kernel, require


@kernel
def npu_all_gather_base_mm(input, x2, hcom, world_size, gather_output, **rest):
    """input [M, K], x2 [K, N] -> [ranks * M, N], and the gathered input."""
    group = _group(input, x2, hcom, world_size, rest)
    every = [torch.empty_like(input, dtype=torch.float32) for _ in range(world_size)]
    group.allgather([every], [input.float()]).wait()
    whole = torch.cat(every)
    return (whole @ x2.float()).to(input.dtype), whole.to(input.dtype) if gather_output else None


@kernel
def npu_mm_reduce_scatter_base(input, x2, hcom, world_size, reduce_op, **rest):
    """input [M, K], x2 [K, N] -> [M / ranks, N]. Each rank's product is rounded to be sent."""
    group = _group(input, x2, hcom, world_size, rest)
    require(reduce_op == "sum" and len(input) % world_size == 0, "the ranks must divide M")
    group.allreduce([total := (input.float() @ x2.float()).to(input.dtype).float()]).wait()
    return total.chunk(world_size)[group.rank()].to(input.dtype)


def _group(input, x2, hcom, world_size, rest):
    from tests.support.npu.device import Device

    require(not any(rest.values()), "bias, quantisation and other modes are not modelled")
    require(input.dtype == x2.dtype and input.element_size() == 2, "fp16 or bf16 operands")
    require(input.dim() == x2.dim() == 2 and input.is_contiguous(), "a 2-D input, not transposed")
    require(x2.is_contiguous() or x2.t().is_contiguous(), "x2 may be transposed, and no more")
    require(256 <= input.shape[1] < 65535, "K must lie in [256, 65535)")
    group = Device.hccl.groups[int(hcom) - 1]
    require(group.size() == world_size, "world_size must be the communicator's")
    if torch.npu.get_device_name().startswith("Ascend910B"):
        require(world_size in (2, 4, 8), "an A2 takes 2, 4 or 8 ranks")
        require(vars(Device.hccl).setdefault("fused", hcom) == hcom, "an A2 takes one communicator")
    return group

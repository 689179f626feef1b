"""Half-precision matmuls on the CPU, computed in fp32.

Without native bf16 instructions, torch's own are many times slower than fp32. Accelerators also
accumulate in fp32 and round once, so the results are of the same kind.
"""

import functools
import warnings
from typing import Any

import torch

HALF = (torch.bfloat16, torch.float16)


@functools.cache
def compute_half_products_in_fp32() -> torch.library.Library:
    """Take over torch's CPU kernels. The cache keeps the registration alive."""
    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm", "baddbmm"):
        kernel = functools.partial(_widened, torch.library.get_kernel(f"aten::{name}", "CPU"))
        with warnings.catch_warnings(action="ignore"):  # torch warns of any override.
            library.impl(name, kernel, "CPU", with_keyset=True)
    return library


def _widened(kernel: Any, keys: Any, *tensors: torch.Tensor, **scalars: Any) -> torch.Tensor:
    dtype = tensors[0].dtype
    if dtype not in HALF or any(tensor.dtype != dtype for tensor in tensors):
        return kernel.call_boxed(keys, *tensors, **scalars)
    return kernel.call_boxed(keys, *(tensor.float() for tensor in tensors), **scalars).to(dtype)

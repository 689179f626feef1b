"""CPU kernels for torch_npu's operators, written from its documentation.

To add one, decorate it with `registry.kernel` in a new module, and import that module here.
"""

from tests.support.npu.kernels import (
    attention,
    cross_entropy,
    geglu,
    grouped_matmul,
    mc2,
    mxfp8,
    permute,
    rms_norm,
    rotary,
    sparse,
    swiglu,
    top_k,
    torch_operators,
)

__all__ = [
    "attention",
    "cross_entropy",
    "geglu",
    "grouped_matmul",
    "mc2",
    "mxfp8",
    "permute",
    "rms_norm",
    "rotary",
    "sparse",
    "swiglu",
    "top_k",
    "torch_operators",
]

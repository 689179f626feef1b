"""The real torch_npu wheel on a machine without CANN. Nothing here runs on an NPU.

`load_cpu_kernels` checks values: torch_npu's schemas and autograd, over CPU kernels written from
its documentation. `load_pretend_device` checks placement: fake tensors on the `npu` device.
Each changes its process for good, so call one, once, in a `Worker` or another fresh process.
"""

from tests.support.npu.counting import count_operators
from tests.support.npu.cpu_lane import enter_lane, load_cpu_kernels
from tests.support.npu.kernels.registry import LimitError, calls
from tests.support.npu.pretend import fake_npu, load_pretend_device, select_npu_platform
from tests.support.npu.wheel import prepare
from tests.support.npu.worker import Worker

__all__ = [
    "LimitError",
    "Worker",
    "calls",
    "count_operators",
    "enter_lane",
    "fake_npu",
    "load_cpu_kernels",
    "load_pretend_device",
    "prepare",
    "select_npu_platform",
]

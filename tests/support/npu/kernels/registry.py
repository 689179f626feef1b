"""Attach Python functions to torch_npu's schemas as CPU kernels."""

from collections import Counter
from collections.abc import Callable

import torch

calls: Counter[str] = Counter()

_kernels: dict[str, Callable] = {}
# Registrations last only as long as their library object.
_libraries: list[torch.library.Library] = []


class LimitError(RuntimeError):
    """The call is outside what torch_npu documents as working."""


def require(condition, message: str) -> None:
    if not condition:
        raise LimitError(message)


def require_floats(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        require(
            tensor.dtype in (torch.float16, torch.bfloat16, torch.float32),
            f"dtype must be float16, bfloat16 or float32, not {tensor.dtype}",
        )


def kernel(function: Callable) -> Callable:
    """Implement the operator of the same name. It gets every argument of the schema by keyword."""
    _kernels[function.__name__] = function
    return function


def install() -> None:
    library = torch.library.Library("npu", "IMPL")
    _libraries.append(library)
    for name, function in _kernels.items():
        operator = getattr(torch.ops.npu, name).default
        library.impl(name, _cpu_kernel(operator, function), "CPU")
        # torch_npu registers its derivatives for its own device only.
        if operator.has_kernel_for_dispatch_key(torch.DispatchKey.AutogradPrivateUse1):
            library.impl(name, _derivative(operator), "AutogradCPU", with_keyset=True)


def _cpu_kernel(operator, function: Callable) -> Callable:
    schema = operator._schema.arguments
    names = [argument.name for argument in schema]
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}

    def run(*args, **kwargs):
        calls[function.__name__] += 1
        # With gradients on, an operator that has no derivative would gain one from its kernel.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(**defaults | dict(zip(names, args, strict=False)) | kwargs)

    return run


def _derivative(operator) -> Callable:
    real = torch.library.get_kernel(operator, "AutogradPrivateUse1")
    return lambda keys, *args, **kwargs: real.call_boxed(keys, *args, **kwargs)

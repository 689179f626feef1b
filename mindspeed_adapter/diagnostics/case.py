"""An operator, forward and backward on the present device, against its plain formula."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mindspeed_adapter.diagnostics.timings import seconds
from mindspeed_adapter.platforms.devices import default_device

# The largest error of any output or gradient, over that tensor's largest entry.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}


@dataclass
class Case:
    """`inputs` are differentiated. `options` are passed by name, tensors among them too."""

    name: str
    fused: Callable
    plain: Callable
    inputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    dtypes: tuple[torch.dtype, ...] = tuple(TOLERANCES)
    is_timed: bool = True


def check(case: Case) -> Iterator[dict[str, str]]:
    """A row for each dtype. The reference is computed once, on the host, in float64."""
    # Rounded so that every dtype holds exactly the same inputs.
    case = _placed(_placed(case, torch.bfloat16, "cpu"), torch.float16, "cpu")
    wanted = _run(case.plain, _placed(case, torch.float64, "cpu"))
    for dtype in case.dtypes:
        row = {"check": case.name, "dtype": str(dtype).removeprefix("torch.")}
        row |= {"error": "", "limit": f"{TOLERANCES[dtype]:.0e}", "speed-up": ""}
        try:
            placed = _placed(case, dtype, default_device())
            error = max(map(_error, _run(case.fused, placed), wanted))
            if case.is_timed:
                speed_up = _seconds(case.plain, placed) / _seconds(case.fused, placed)
                row["speed-up"] = f"{speed_up:.1f}x"
        except RuntimeError as failure:  # One kernel that will not run must not hide the rest.
            yield row | {"result": f"FAILED: {' '.join(str(failure).split())[:300]}"}
            continue
        result = "ok" if error <= TOLERANCES[dtype] else "MISMATCH"
        yield row | {"error": f"{error:.1e}", "result": result}


def _error(found: Tensor, wanted: Tensor) -> float:
    error = (found.cpu().double() - wanted).abs().max() / wanted.abs().max()
    return error.nan_to_num(torch.inf).item()


def _placed(case: Case, dtype: torch.dtype, device: Any) -> Case:
    def place(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return (value.to(dtype) if value.is_floating_point() else value).to(device)

    options = {name: place(value) for name, value in case.options.items()}
    return replace(case, inputs=[place(x) for x in case.inputs], options=options)


def _run(function: Callable, case: Case) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in case.inputs]
    out = function(*inputs, **case.options)
    if not out.requires_grad:
        return [out]
    # Uneven, the same in every dtype, and free of any device's random numbers.
    grad = (torch.arange(out.shape[-1]) % 7 - 2.5).to(out.dtype).to(out.device).expand_as(out)
    grad = grad * (torch.arange(len(out)) % 3 + 1).to(grad).view(-1, *[1] * (out.dim() - 1))
    return [out.detach(), *torch.autograd.grad(out, inputs, grad)]


def _seconds(function: Callable, case: Case) -> float:
    return seconds(lambda: _run(function, case))

"""Where two kernels compete, the time of each, by the flags that choose it."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from mindspeed_adapter import platforms
from mindspeed_adapter.ops.attention_packed import TiledAttention
from mindspeed_adapter.ops.attention_tiles import Options
from mindspeed_adapter.ops.linear import add_product
from mindspeed_adapter.parallel.overlapped_linear import Link, column_product, row_product
from mindspeed_adapter.platforms.devices import default_device

DEFAULT = "no flag"


def seconds(function: Callable[[], object]) -> float:
    """The fastest of three calls. The first may also compile, or open a communicator."""
    times = []
    for _ in range(3):
        platforms.current().runtime.synchronize()
        start = time.perf_counter()
        function()
        platforms.current().runtime.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def compare(size: int) -> Iterator[dict[str, str]]:
    """A row for each choice, on an NPU, in bf16, with `size` tokens and as many channels."""
    contests = {"weight gradient": _accumulations(size), "ring attention's update": _updates(size)}
    if dist.is_initialized() and dist.get_world_size() > 1:
        contests["tensor-parallel MLP"] = _overlaps(size)
    for name, choices in contests.items():
        times = {flag: seconds(function) for flag, function in choices.items()}
        for flag, taken in times.items():
            verdict = "use this" if flag == min(times, key=times.__getitem__) else ""
            yield {"work": name, "flag": flag, "ms": f"{1000 * taken:.2f}", "": verdict}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=default_device()).bfloat16()


def _accumulations(size: int) -> dict[str, Callable]:
    total, grad, x = _random(3 * size, size).float(), _random(size, 3 * size), _random(size, size)
    fused: dict[str, Callable] = {
        f"--gradient-accumulation-kernel {kernel}": partial(add_product, total, kernel, grad, x)
        for kernel in ("grouped", "addmm")
    }
    return fused | {"--no-gradient-accumulation-fusion": lambda: total.add_(grad.t() @ x)}


def _updates(size: int) -> dict[str, Callable]:
    out = _random(size, 1, size // 128, 128)
    flags = {DEFAULT: False, "--use-fused-ring-attention-update": True}
    rings = {flag: TiledAttention(out, out, out, Options(1.0), x) for flag, x in flags.items()}
    lse = out[..., 0].float()
    return {flag: partial(ring.update, slice(None), out, lse) for flag, ring in rings.items()}


def _overlaps(size: int) -> dict[str, Callable]:
    group, x = dist.group.WORLD, _random(size // dist.get_world_size(), 1, size).requires_grad_()
    weight = _random(size, size).requires_grad_()
    assert group is not None

    def step(link: Link) -> None:
        row_product(column_product(x, weight, link)[0], weight, link).sum().backward()

    links = {DEFAULT: (1, False), "--use-ascend-coc": (4, False), "--use-ascend-mc2": (4, True)}
    return {flag: partial(step, Link(group, True, *each)) for flag, each in links.items()}

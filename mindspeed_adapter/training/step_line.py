"""More fields on Megatron's line for a step: speed, progress, and the balance of experts."""

import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.transformer.moe.router import Router
from megatron.training import training
from torch import Tensor

from mindspeed_adapter import platforms
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.platforms.devices import default_device

# Dense half-precision TFLOP/s. The first that is in the device's name counts.
PEAKS = {"910B2": 376, "910B3": 313, "910B4": 280, "A100": 312, "A800": 312}
PEAKS |= {"H100 PCIe": 756, "H100 80GB": 989, "H200": 989}


def peak_tflops(args: Namespace) -> float | None:
    platform = platforms.current()
    if args.peak_tflops or platform.name == "cpu" or not (args.bf16 or args.fp16):
        return args.peak_tflops
    device = platform.runtime.get_device_name()
    return next((peak for name, peak in PEAKS.items() if name in device), None)


@contextmanager
def extended(args: Namespace) -> Iterator[None]:
    """Around Megatron's loop."""
    line = _Line(args)
    with swapped(
        training,
        train_step=partial(line.step, training.train_step),
        training_log=partial(line.log, training.training_log),
    ):
        yield


class _Line:
    def __init__(self, args: Namespace) -> None:
        self.args, self.flops = args, 0.0
        self.tokens: list[float] = []  # Of each step since the last line.
        self.counts: dict[Any, Tensor] = {}
        self.is_first, self.has_counts = True, False

    def step(self, train_step: Callable, *more: Any, **given: Any) -> Any:
        """Experts' tokens are counted only in a step that is logged."""
        is_logged = self.is_first or (given["iteration"] + 1) % self.args.log_interval == 0
        chunks = more[2] if is_logged and self.args.num_experts else ()
        routers = (x for chunk in chunks for x in chunk.modules() if isinstance(x, Router))
        hooks = [router.register_forward_hook(self._count, with_kwargs=True) for router in routers]
        self.is_first, self.has_counts = False, bool(chunks)
        try:
            return train_step(*more, **given)
        finally:
            for hook in hooks:
                hook.remove()

    def _count(self, router: Any, inputs: tuple, given: dict, outputs: tuple) -> None:
        chosen, padding = outputs[1], given.get("padding_mask", (*inputs, None)[1])
        chosen = chosen if padding is None else chosen & ~padding.reshape(-1, 1)
        self.counts[router] = self.counts.get(router, 0) + chosen.sum(0, dtype=torch.float32)

    def _busiest(self) -> float:
        """The most tokens that any layer's expert took, over that layer's mean. A collective."""
        layers, depths = self.args.num_layers, self.args.mtp_num_layers or 0
        table = torch.zeros(layers + depths, self.args.num_experts, device=default_device())
        while self.counts:
            router, counts = self.counts.popitem()
            table[router.layer_number - 1 + layers * router.is_mtp_layer] += counts
        dist.all_reduce(table)  # Over the world: any other group would cost HCCL more buffers.
        return (table.amax(1) / table.mean(1).clamp(min=1e-9)).max().item()

    def log(self, training_log: Callable, *more: Any, **given: Any) -> Any:
        whole = get_current_global_batch_size() * self.args.seq_length
        self.tokens.append(given.get("total_real_tokens_in_batch") or whole)
        balance = [f"busiest expert: {self._busiest():.2f}x"] if self.has_counts else []
        show, count = training.print_rank_last, training.num_floating_point_operations

        def note_flops(*inputs: Any, **options: Any) -> float:
            self.flops = count(*inputs, **options)
            return self.flops

        def show_more(line: str) -> None:
            if found := re.search(r"iteration +(\d+)/.*samples: +(\d+).*\(ms\): ([\d.]+)", line):
                fields = self._fields(int(found[1]), int(found[2]), float(found[3]) / 1000)
                line += "".join(f" {field} |" for field in (*fields, *balance))
            show(line)

        with swapped(training, print_rank_last=show_more, num_floating_point_operations=note_flops):
            return training_log(*more, **given)

    def _fields(self, iteration: int, consumed: int, seconds: float) -> Iterator[str]:
        args, seconds, tokens = self.args, max(seconds, 1e-4), self.tokens
        self.tokens, mean = [], sum(tokens) / len(tokens)
        yield f"tokens per second: {mean / seconds:.0f}"
        if peak := peak_tflops(args):
            flops = self.flops * mean / tokens[-1]  # Megatron counts the last step's.
            yield f"MFU: {flops / seconds / args.world_size / peak / 1e12:.1%}"
        if (sizes := getattr(args, "split_sizes", None)) and sizes[0]:
            yield f"epoch: {consumed / sizes[0]:.2f}"
        yield f"time left: {timedelta(seconds=round((args.train_iters - iteration) * seconds))}"

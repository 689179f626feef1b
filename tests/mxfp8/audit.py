"""Record every linear layer's operands in a real launch, and hold its products to the formula.

Whole models cannot be compared closely: fp32's noise sends a few values to another FP8 neighbour.
"""

import re
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from mindspeed_adapter.layers.experts import Linears
from mindspeed_adapter.layers.te.linear import Linear
from mindspeed_adapter.patching import wrap
from tests.mxfp8.formula import products
from tests.support.parity import named_globally
from tests.support.training import run_launcher

# Matrices that no linear layer multiplies by.
OTHERS = r"embedding|router|conv1d|gate_weight|hc_|\.ape$|linear_o_group_proj"


class Record(NamedTuple):
    weight: torch.Tensor
    total: torch.Tensor | None  # The main gradient, before any reduction.
    calls: list[dict]  # x and out, and after a backward pass grad and grad_x.


class Split(NamedTuple):
    is_row: bool = False
    is_sequence_parallel: bool = False
    ranks: tuple = ()


def host(x):
    return x.detach().to("cpu", copy=True)


def watch(call, names, parts, join=lambda parts: parts[0]):
    """Keep a tensor's value under the first name, and its gradient under the second."""
    call[names[0]], grads = join([host(x) for x in parts]), {}

    def keep(index, grad):
        grads[index] = host(grad)
        if len(grads) == len(parts):
            call[names[1]] = join([grads[i] for i in range(len(parts))])

    for index, part in enumerate(parts):
        if part.requires_grad:
            part.register_hook(partial(keep, index))


def record(flags):
    """On one rank. Returns each step's {name: (Record, Split)}."""
    steps, weights, calls, splits = [], {}, defaultdict(list), defaultdict(Split)

    def before(module, args):
        if args:  # A view of its own gets this layer's gradient alone.
            calls[module.weight].append({})
            watch(calls[module.weight][-1], ("x", "grad_x"), [x := args[0].view_as(args[0])])
            return x, *args[1:]

    def after(module, args, result):
        if args:
            blocks = result[0] if isinstance(result[0], tuple) else result[:1]
            heads = module.config.num_attention_heads // module.tp_group.size() if blocks[1:] else 1

            def join(parts):
                return torch.cat([x.unflatten(-1, (heads, -1)) for x in parts], -1).flatten(-2)

            watch(calls[module.weight][-1], ("out", "grad"), blocks, join)

    def multiply(self, x, original=Linears.multiply):
        watch(call := {}, ("x", "grad_x"), [x := x.view_as(x)])
        watch(call, ("out", "grad"), [out := original(self, x)])
        for index, (module, suffix) in enumerate(self.experts):
            calls[getattr(module, f"weight{suffix}")].append((call, self.groups.sizes, index))
        return out

    Linears.multiply = multiply

    def own(call):
        if isinstance(call, dict):
            return call
        return {name: x.split(call[1])[call[2]] for name, x in call[0].items()}

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="Probes.")
    def probe(original, *args, **kwargs):
        chunks, optimizer, scheduler = original(*args, **kwargs)
        for (name, _), weight in named_globally(chunks):
            if weight.dim() == 2 and not re.search(f"{OTHERS}|lora_", name):
                weights[name] = weight
        for module in (module for chunk in chunks for module in chunk.modules()):
            if isinstance(module, ColumnParallelLinear | RowParallelLinear | Linear):
                module.register_forward_pre_hook(before)
                module.register_forward_hook(after)
                if not module.explicit_expert_comm:
                    ranks = tuple(dist.get_process_group_ranks(module.tp_group))
                    is_row = hasattr(module, "input_is_parallel")
                    splits[module.weight] = Split(is_row, module.sequence_parallel, ranks)
        return chunks, optimizer, scheduler

    @wrap("megatron.core.distributed.finalize_model_grads:finalize_model_grads", reason="A probe.")
    def end_step(original, *args, **kwargs):
        steps.append({})
        for name, weight in weights.items():
            total = host(weight.main_grad) if weight.requires_grad else None
            seen = [own(call) for call in calls.pop(weight)]
            steps[-1][name] = Record(host(weight), total, seen), splits[weight]
        return original(*args, **kwargs)

    run_launcher(flags)
    return steps


def errors(results, recipe_of):
    """{(name, product): the worst relative error of any rank and step}."""
    worst = defaultdict(float)
    for rank, steps in enumerate(results):
        for step, records in enumerate(steps):
            for name, (_, split) in records.items():
                ranks = split.ranks or (rank,)
                peers = [results[peer][step][name][0] for peer in ranks]
                for kind, found, wanted in compared(
                    peers, ranks.index(rank), split, recipe_of(name)
                ):
                    error = (found.double().flatten() - wanted.flatten()).norm()
                    error = (error / wanted.norm().clamp(1e-30)).nan_to_num(torch.inf)
                    worst[name, kind] = max(worst[name, kind], error.item())
    return worst


def compared(peers, rank, split, recipe):
    """Each rank multiplies the whole sequence by its own part of the weight."""
    shared, summed = ("grad", 0) if split.is_row else ("x", 1)
    total = torch.zeros_like(peers[rank].weight, dtype=torch.float64)
    for calls in zip(*(peer.calls for peer in peers), strict=True):
        own, calls = calls[rank], [{"grad": call["out"] * 0} | call for call in calls]
        if split.is_sequence_parallel:
            calls = [call | {shared: torch.cat([x[shared] for x in calls])} for call in calls]
        each = [
            products(call["x"].flatten(0, -2), peer.weight, call["grad"].flatten(0, -2), recipe)
            for call, peer in zip(calls, peers, strict=True)
        ]
        wanted = list(each[rank])
        wanted[summed] = sum(x[summed] for x in each)
        if split.is_sequence_parallel:
            wanted[summed] = wanted[summed].chunk(len(peers))[rank]
        yield from ((x, own[x], wanted[i]) for i, x in enumerate(("out", "grad_x")) if x in own)
        total += wanted[2]
    if peers[rank].total is not None:
        yield "grad_weight", peers[rank].total, total

"""Reading masters and weights off a Megatron optimizer, whichever way it stores them."""

import torch

from mindspeed_adapter.optim.remainders import split_of


def values_of(master):
    split = split_of(master)
    return split.to_host() if split else master.detach().flatten().clone()


def same_bits(left, right):
    return left.dtype == right.dtype and torch.equal(
        left.flatten().view(torch.uint8), right.flatten().view(torch.uint8)
    )


def rounded(master):
    """To the nearest bf16, ties away from zero: a nudge outward settles a tie and nothing else."""
    mantissa, exponent = (master.double() * (1 + 2**-30)).frexp()
    return (mantissa * 256).round().ldexp(exponent - 8).bfloat16()


def snapshot(optimizer, named_parameters):
    """{name: {kind: flat tensor}}, in which NaN stands for the elements of other ranks."""
    found = {}
    for name, param in named_parameters:
        found[name] = {"weight": param.detach().flatten().clone()}
        for each in optimizer.chained_optimizers:
            master = getattr(param, "main_param", None)
            if not any(master is held for held in each.get_parameters()):
                continue
            span = slice(None)
            if each.config.use_distributed_optimizer:
                owned = each._get_model_param_range_map(param)["param"]
                span = slice(owned.start, owned.end)
            for kind, part in {"master": values_of(master), **each.state.get(master, {})}.items():
                found[name][kind] = torch.full((param.numel(),), torch.nan)
                found[name][kind][span] = part.flatten()
    return found


def merged(snapshots):
    """One snapshot of whole tensors from those of all ranks, whose weights must agree."""
    whole = {}
    for each in snapshots:
        for name, tensors in each.items():
            for kind, tensor in tensors.items():
                seen = whole.setdefault(name, {}).setdefault(kind, tensor)
                assert kind != "weight" or same_bits(seen, tensor), f"replicas of {name} differ"
                whole[name][kind] = torch.where(seen.isnan(), tensor, seen)
    assert not any(x.isnan().any() for tensors in whole.values() for x in tensors.values())
    return whole

"""What the dispatcher issues, and when: collectives, waits for the device, and operator calls."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.ops import grouped_matmul
from mindspeed_adapter.patching.swap import swapped
from tests.moe.layers import FUSED, GROUPED, OVERLAP, SHARED, make_input, make_layer
from tests.support.npu import count_operators, run_on_npu
from tests.support.ranks import run_ranks


@contextmanager
def recorded():
    """`>` starts an all-to-all of rows and `<` waits for one. `x` is a product with the experts'
    weights, and `w` their gradient. `G` is an all-gather, and `p` an all-to-all of probabilities.
    """
    events, all_to_all = [], dist.all_to_all_single

    def noting(letter, function):
        return lambda *args, **kwargs: (events.append(letter), function(*args, **kwargs))[1]

    def exchange(into, *args, **kwargs):
        events.append(">" if into.dim() == 2 else "p")
        work = all_to_all(into, *args, **kwargs)
        return SimpleNamespace(wait=noting("<", work.wait)) if into.dim() == 2 else work

    gather = noting("G", dist.all_gather_into_tensor)
    with (
        swapped(dist, all_to_all_single=exchange, all_gather_into_tensor=gather),
        swapped(
            grouped_matmul,
            _multiply=noting("x", grouped_matmul._multiply),
            _weight_gradients=noting("w", grouped_matmul._weight_gradients),
        ),
    ):
        yield events


class HostReads(TorchFunctionMode):
    """Calls that would make the host wait, if the tensor were on a device."""

    NAMES = "cpu item tolist __bool__ __int__ __index__ __float__ nonzero masked_select bincount"

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.NAMES.split():
            self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def schedules():
    found = {}
    for name, flags in (("plain", FUSED), ("overlapped", OVERLAP)):
        for crowded in (False, True):
            layer = make_layer(ep=2, moe_alltoall_overlap_stages=3, **flags)
            x, grad = make_input(layer, crowded)
            with recorded() as events, HostReads() as reads:
                out, _ = layer(x)
                events.append(" ")
                out.backward(grad)
            found[name, crowded] = "".join(events), reads.names
    return found


def test_every_rank_follows_one_schedule_and_waits_for_the_device_once():
    wanted = {
        "plain": "G>p<xx>< ><xwxw>p<",
        "overlapped": "G>p>p>p<xx><xx><xx><<< >>><xx>p<xx>p<xx>pwwwwww<<<",
    }
    for found in run_ranks(2, schedules).results:
        for (name, _), (events, reads) in found.items():
            assert (events, reads) == (wanted[name], ["cpu"])


def calls_by_experts(ep, flags):
    found = []
    for experts in (16, 128):
        # Every expert is chosen, so that neither count has the one call that clears idle ones.
        layer = make_layer(ep, num_moe_experts=experts, moe_router_topk=experts, **flags, **SHARED)
        x, grad = make_input(layer)
        layer(x)  # Builds the tables that later steps reuse.
        with count_operators(views=False) as counts:
            layer(x)[0].backward(grad)
        found.append(counts)
    return found


@pytest.mark.parametrize(("ep", "flags"), [(1, FUSED), (2, OVERLAP)])
def test_npu_calls_do_not_grow_with_the_experts(ep, flags):
    for few, many in run_on_npu(ep, calls_by_experts, ep, flags).results:
        assert few == many
        assert few["npu.npu_grouped_matmul"] == 6 * (4 if ep > 1 else 1)


def ready_signals():
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    # With 4 experts the tokens are cut too, so each weight serves two stages.
    for experts in (4, 12):
        layer = make_layer(ep=2, num_moe_experts=experts, moe_router_topk=2, **OVERLAP)
        settings = DistributedDataParallelConfig(overlap_grad_reduce=True)
        model = DistributedDataParallel(layer.config, settings, layer)
        x, grad = make_input(layer, crowded=True)
        signals = []

        def note(group, param, *args, signals=signals):
            signals.append((param, param.main_grad.clone()))

        with mock.patch.object(type(model.bucket_groups[0]), "register_grad_ready", note):
            model(x)[0].backward(grad)
        assert sorted(id(p) for p, _ in signals) == sorted(map(id, layer.parameters()))
        assert all(torch.equal(p.main_grad, then) for p, then in signals)
        assert all(p.accumulation_kernel for p in layer.experts.parameters())


def test_an_accumulated_gradient_is_signalled_once_and_when_it_is_whole():
    run_ranks(2, ready_signals)


def unusual_layers():
    layer = make_layer(ep=2, **OVERLAP)
    x, grad = make_input(layer)
    (wanted,) = torch.autograd.grad(layer(x)[0], x, grad)
    layer.experts.requires_grad_(False)
    with recorded() as events:
        layer(x)[0].backward(grad)
    assert "w" not in events
    assert torch.equal(x.grad, wanted)
    with torch.inference_mode():
        assert torch.equal(layer(x)[0], make_layer(ep=2, **OVERLAP)(x)[0])

    expert = make_layer(ep=2, **GROUPED).experts.local_experts[0]
    sequential = make_layer(ep=2)
    assert torch.equal(expert(x)[0], sequential.experts.local_experts[0](x)[0])
    foreign = replace(layer.submodules, experts=lambda *args, **kwargs: sequential.experts)
    with pytest.raises(AdapterError, match="cannot run the SequentialMLP"):
        type(layer)(layer.config, foreign)
    layer.router.topk += 1
    layer.router.register_forward_hook(lambda _, inputs, routing: [x.clone() for x in routing])
    with pytest.raises(AdapterError, match="more than --moe-router-topk"):
        layer(x)


def test_frozen_experts_inference_and_foreign_parts():
    run_ranks(2, unusual_layers)

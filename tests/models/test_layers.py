"""LongCat's layer and DeepSeek-V2's router, built from a config in Python."""

from unittest import mock

import pytest
import torch

from mindspeed_adapter.models import longcat
from tests.deepseek import test_layers as deepseek
from tests.support.ranks import run_ranks

GROUPS = deepseek.MOE | {
    "num_moe_experts": 12,
    "moe_router_pre_softmax": True,
    "moe_router_num_groups": 4,
    "moe_router_group_topk": 2,
    "moe_router_group_score_topk": 1,
    "moe_aux_loss_coeff": 0.3,
    "moe_device_level_aux_loss_coeff": 0.5,
    "moe_comm_aux_loss_coeff": 0.7,
    "moe_token_dispatcher_type": "alltoall",
}


def longcats_attentions_have_a_cache_each():
    sizes = deepseek.SIZES | deepseek.MOE | {"num_zero_experts": 2}
    with mock.patch.multiple(deepseek, layer_spec=longcat.layer_spec, SIZES=sizes):
        deepseek.decoding_with_a_cache()


def balancing_gradient(padding, **options):
    router = deepseek.router_of(deepseek.build(**GROUPS | options))
    probs, chosen = router(torch.randn(9, 2, deepseek.SIZES["hidden_size"]), padding)
    return chosen, torch.autograd.grad(0 * probs.sum(), router.weight)[0]


def balancing_counts_the_tokens_that_a_capacity_drops():
    for padding, pads in ((None, False), (None, True), (torch.arange(18).view(9, 2) > 14, False)):
        every, wanted = balancing_gradient(padding)
        kept, found = balancing_gradient(
            padding, moe_expert_capacity_factor=0.5, moe_pad_expert_input_to_capacity=pads
        )
        assert kept.sum() < every.sum() and wanted.abs().max() > 0.01
        torch.testing.assert_close(found, wanted)


@pytest.mark.releases
@pytest.mark.parametrize(
    "check",
    [longcats_attentions_have_a_cache_each, balancing_counts_the_tokens_that_a_capacity_drops],
)
def test_on_one_rank(check):
    run_ranks(1, check)

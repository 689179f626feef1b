"""The bf16 loss stays within its stated bound, and accumulation loses no gradient."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mindspeed_adapter.parallel.vocab_loss import cross_entropy
from tests.support.ranks import run_ranks


@given(st.integers(0, 999), st.sampled_from([0.1, 3, 100]), st.sampled_from([-200, 0, 12, 25]))
def test_the_loss_and_its_gradient(seed, spread, lead):
    """`lead` raises the label's logit, from a hopeless token to one that is all but certain."""
    torch.manual_seed(seed)
    labels = torch.randint(3000, (32,))
    logits = (spread * torch.randn(32, 3000) + lead * F.one_hot(labels, 3000)).bfloat16()
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    found, wanted = cross_entropy(ours, labels), F.cross_entropy(exact, labels, reduction="none")
    assert (
        (found - wanted).abs() <= (0.01 * wanted).clamp(max=0.004) + 1e-7 * wanted + 1e-15
    ).all()
    (found.sum() / 7).backward()
    (wanted.sum() / 7).backward()
    error, size = ((ours.grad - exact.grad).norm(dim=1), exact.grad.norm(dim=1))
    assert (error <= 0.015 * size + 1e-15).all()


def errors_of_columns():
    """Each column's gradient against its own size. The first of each rank is a rare token."""
    torch.distributed.init_process_group("nccl")
    torch.manual_seed(0)
    logits, labels = (
        torch.randn(256, 2, 50),
        torch.randint(1, 50, (256,)) + 50 * (torch.arange(256) % 2),
    )
    logits[..., 0] -= 15
    exact = logits.flatten(1).bfloat16().double().requires_grad_()
    ours = logits[:, rank := torch.distributed.get_rank()].bfloat16().requires_grad_()
    (cross_entropy(ours, labels, torch.distributed.group.WORLD).sum() / 7).backward()
    (F.cross_entropy(exact, labels, reduction="sum") / 7).backward()
    wanted = exact.grad.chunk(2, 1)[rank]
    return (ours.grad - wanted).norm(dim=0) / wanted.norm(dim=0)


def test_a_split_vocabulary_gives_every_column_its_gradient():
    assert torch.cat(run_ranks(2, errors_of_columns).results).max() < 0.015


def test_fp16_keeps_the_exact_loss():
    logits, labels = 5 * torch.randn(9, 500).half(), torch.randint(500, (9,))
    wanted = F.cross_entropy(logits.float(), labels, reduction="none")
    torch.testing.assert_close(cross_entropy(logits, labels), wanted)


def main_gradient(fusion, overlap):
    """One weight serves a layer that accumulates, and an operator that knows nothing of that."""
    from megatron.core import distributed, mpu, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    torch.distributed.init_process_group("nccl")
    mpu.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=1, gradient_accumulation_fusion=fusion
    )
    options = {"config": config, "init_method": config.init_method}
    layer, x = tensor_parallel.ColumnParallelLinear(4, 4, **options), torch.randn(3, 1, 4)
    layer(x)[0].sum().backward()  # With no DDP, it gets an ordinary gradient.
    assert layer.weight.grad.any()
    layer.zero_grad()
    reduction = distributed.DistributedDataParallelConfig(overlap_grad_reduce=overlap)
    model = distributed.DistributedDataParallel(config, reduction, layer)
    assert hasattr(layer.weight, "accumulation_kernel") == fusion
    with model.no_sync():
        model(x)[0].square().sum().backward()
    (model(x)[0].sum() + layer.weight.exp().sum()).backward()
    model.finish_grad_sync()
    return layer.weight.main_grad


@pytest.mark.releases
@pytest.mark.parametrize("overlap", [False, True])
def test_a_gradient_from_another_operator_is_added_too(overlap):
    fused, plain = (run_ranks(1, main_gradient, on, overlap).results for on in (True, False))
    torch.testing.assert_close(fused, plain)

"""`reuse_fp32_param` from Python: twin models are given the same gradients."""

import copy
import gc
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks.harness import start_megatron
from benchmarks.storage import StorageTracker
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.optim.remainders import SplitMainParam, split_of
from tests.optim.masters import merged, rounded, same_bits, snapshot, values_of
from tests.support.ranks import run_ranks

# No length is a multiple of a vector's, and the embedding is most of the model and many pieces.
SHAPES = {"embedding": (1021, 211), "matrix": (67, 45), "bias": (45,), "scalar": (1,)}
SHAPES |= {"convolution": (5, 1, 3)}


def build(reuse, dtype=torch.bfloat16, with_fp32=True, fp32_grads=True, **options):
    from megatron.core import distributed, optimizer, transformer

    start_megatron()
    torch.manual_seed(0)
    module = torch.nn.ParameterDict({n: torch.randn(s).to(dtype) for n, s in SHAPES.items()})
    if with_fp32:
        module["fp32"] = torch.randn(7, 33)
    config = transformer.TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    options = {"lr": 1e-2, "weight_decay": 0.1, "clip_grad": 1.0, "bf16": True} | options
    settings = optimizer.OptimizerConfig(reuse_fp32_param=reuse, **options)
    reduction = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=fp32_grads, use_distributed_optimizer=settings.use_distributed_optimizer
    )
    model = distributed.DistributedDataParallel(config, reduction, module.cuda())
    return model, optimizer.get_megatron_optimizer(settings, [model])


def step(model, optimizer, seed, scale=1.0):
    torch.manual_seed(seed)
    for param in model.parameters():
        param.main_grad.copy_(torch.randn(param.shape) * scale)
    return optimizer.step()


def assert_twins(ordinary, split):
    for left, right in zip(ordinary[1].get_parameters(), split[1].get_parameters(), strict=True):
        assert same_bits(values_of(left), values_of(right))
        for name, moment in ordinary[1].optimizer.state[left].items():
            assert same_bits(moment, split[1].optimizer.state[right][name])
    # Whole weights, so also what other ranks sent.
    found = [None] * torch.distributed.get_world_size()
    halves = [(n, p) for n, p in split[0].named_parameters() if p.dtype == torch.bfloat16]
    torch.distributed.all_gather_object(found, snapshot(split[1], halves))
    assert all(same_bits(x["weight"], rounded(x["master"])) for x in merged(found).values())
    assert same_bits(ordinary[0].module["fp32"].data, split[0].module["fp32"].data)


VARIANTS = [
    {},
    {"fp32_grads": False},
    {"use_fused_adamw": False},
    {"decoupled_weight_decay": False},
    {"loss_scale": 8.0, "log_num_zeros_in_grad": True},
    {"clip_grad": 0.0},
]


def compare_variants(is_distributed):
    for variant in VARIANTS:
        options = variant | {"use_distributed_optimizer": is_distributed}
        ordinary, split = (build(x, grad_norm_skip_threshold=1e4, **options) for x in (False, True))
        assert any(split_of(master) for master in split[1].get_parameters())
        for seed, scale in enumerate([1.0, 1e-4, 1e4, 1.0]):  # Clipped, not clipped, skipped.
            outcome = step(*split, seed, scale)
            assert outcome == step(*ordinary, seed, scale)
            assert outcome[0] == (scale < 1e4)
            assert_twins(ordinary, split)


@pytest.mark.parametrize(("ranks", "is_distributed"), [(1, False), (1, True), (3, True)])
def test_masters_are_bit_identical(ranks, is_distributed):
    run_ranks(ranks, compare_variants, is_distributed)


def reload_weights():
    for is_distributed in (False, True):
        twins = [build(x, use_distributed_optimizer=is_distributed) for x in (False, True)]
        for model, optimizer in twins:
            step(model, optimizer, 0)
            for param in model.parameters():
                param.data.normal_()[..., 0] = 0  # Under a stale lower half, zero would be NaN.
            optimizer.reload_model_params()
        assert_twins(*twins)
        assert [step(*each, 1)[0] for each in twins] == [True, True]
        assert_twins(*twins)

    for model, optimizer in twins:  # As --load-main-params-from-ckpt does.
        torch.manual_seed(1)
        state = {name: torch.randn(p.shape) for name, p in model.module.named_parameters()}
        state["embedding"][:, 0] = 1 + 2**-8  # A tie, in every rank's shard.
        model.module.load_state_dict(state)
        optimizer.reload_model_params(state_dict={"model": state})
    for left, right in zip(*(each[1].get_parameters() for each in twins), strict=True):
        assert same_bits(values_of(left), values_of(right))
    assert same_bits(model.module["embedding"].data, rounded(state["embedding"]))


def test_reloading_weights_resets_lower_halves_or_takes_them_from_fp32():
    run_ranks(2, reload_weights)


def state_of_mixed_dtypes():
    for reuse in (False, True):
        saved, loaded = (build(x, use_distributed_optimizer=True) for x in (reuse, not reuse))
        step(*saved, 0)
        loaded[1].load_state_dict(copy.deepcopy(saved[1].state_dict()))
        state = saved[1].chained_optimizers[0].get_parameter_state_dp_zero()
        loaded[1].chained_optimizers[0].load_parameter_state_from_dp_zero(state)
        for each in (saved, loaded):
            step(*each, 1)
        assert_twins(*((loaded, saved) if reuse else (saved, loaded)))


def test_state_moves_both_ways_with_fp32_parameters_in_the_model():
    run_ranks(2, state_of_mixed_dtypes)


def count_bytes(is_distributed):
    """{reuse: (bytes of weights and masters, the peak of a later step)}, from live storages."""
    found = {}
    for reuse in (False, True):
        with StorageTracker() as tracker:
            model, optimizer = build(
                reuse, with_fp32=False, clip_grad=0.0, use_distributed_optimizer=is_distributed
            )
            gc.collect()
            held = tracker.live - model.buffers[0].grad_data.nbytes
            optimizer.step()
            tracker.peak = 0
            optimizer.step()
        found[reuse] = held, tracker.peak
    return found


@pytest.mark.parametrize(("ranks", "is_distributed"), [(1, False), (2, True)])
def test_bytes_and_peak(ranks, is_distributed):
    count = sum(torch.Size(shape).numel() for shape in SHAPES.values())
    for found in run_ranks(ranks, count_bytes, is_distributed).results:
        assert found[False][0] == pytest.approx(2 * count + 4 * count / ranks, rel=0.005)
        assert found[True][0] == pytest.approx(2 * count + 2 * count / ranks, rel=0.005)
        assert found[False][1] - found[True][1] > 0.85 * 2 * count / ranks


def offload():
    twins = [build(x) for x in (False, True)]
    for model, optimizer in twins:
        step(model, optimizer, 0)
        optimizer.offload_to_cpu()
        optimizer.restore_from_cpu()
        step(model, optimizer, 1)
    assert_twins(*twins)
    master = model.module["embedding"].main_param
    assert (master.untyped_storage().nbytes(), master.shape) == (4, SHAPES["embedding"])
    assert master.isnan().all()
    with pytest.raises(RuntimeError, match="single memory location"):
        master.copy_(torch.zeros(master.shape))


def test_masters_stay_hollow_through_offload_and_cannot_be_misused_quietly():
    run_ranks(1, offload)


def test_a_gather_in_flight_ends_before_the_weight_is_touched():
    weight = torch.zeros(5, dtype=torch.bfloat16)
    group = SimpleNamespace(param_gather_handle=None)
    master = SplitMainParam(weight, slice(1, 4), 2, group)
    group.param_gather_handle = SimpleNamespace(wait=lambda: weight.fill_(2))
    master.update(lambda _, values: values.add_(1))
    assert weight.tolist() == [2, 3, 3, 3, 2]


def refusals():
    for options, words in [
        ({"bf16": False, "dtype": torch.float32}, "needs --bf16"),
        ({"bf16": False, "fp16": True, "dtype": torch.float16}, "needs --bf16"),
        ({"dtype": torch.float16}, "the model has torch.float16"),
        ({"optimizer": "sgd"}, "--optimizer sgd"),
        ({"optimizer": "muon"}, "--optimizer muon"),
        (
            {"optimizer_cpu_offload": True, "use_distributed_optimizer": True},
            "main params on the host",
        ),
        ({"swap_optimizer": True, "use_distributed_optimizer": True}, "with --swap-optimizer"),
    ]:
        with pytest.raises(AdapterError, match=words):
            build(True, **options)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AdapterError, match="Apex"):
        patch.setitem(sys.modules, "apex", SimpleNamespace())
        build(True)


def test_refusals():
    run_ranks(1, refusals)

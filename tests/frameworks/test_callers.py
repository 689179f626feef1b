"""Callers that build their own configs, batches and optimizer, with no launch's arguments."""

from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch

from mindspeed_adapter import frameworks
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.token_layout import packed_freqs
from tests.support.ranks import run_ranks

SIZES = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def no_options(monkeypatch):
    monkeypatch.setattr(frameworks, "FIELDS", {})
    monkeypatch.setattr(frameworks, "_given", {})


def new_config(**options):
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(**SIZES, **options)


@pytest.mark.parametrize(
    ("ends", "positions"),
    [
        ([0, 8, 12, 16], [[0, 1, 6, 7, 0, 3, 0, 3], [2, 3, 4, 5, 1, 2, 1, 2]]),
        ([0, 4, 8], [[0, 3, 0, 3], [1, 2, 1, 2]]),
    ],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_table_and_picked_angles_of_one_length_give_the_same(ends, positions, rank):
    group = SimpleNamespace(size=lambda: 2, rank=lambda: rank)
    own = torch.tensor(positions[rank])
    table = torch.outer(torch.arange(len(own)), torch.tensor([1.0, 0.1]))[:, None, None]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        for given in (table, table[own]):
            assert packed_freqs(given, len(own), torch.tensor(ends), group).equal(table[own])


def train_as_a_framework():
    from megatron.core import mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    torch.distributed.init_process_group("nccl")
    torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())
    mpu.initialize_model_parallel(2)
    torch.manual_seed(0)  # And not the tracker.
    config = new_config(tensor_model_parallel_size=2, attention_dropout=0.0, hidden_dropout=0.0)
    model = GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 32, 8)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), model)
    optimizer = get_megatron_optimizer(OptimizerConfig(), [model])
    tokens = torch.arange(8)[None]
    masks = (None, torch.ones(1, 8, dtype=torch.bool), torch.ones(1, 1, 8, 8).tril().bool())
    losses = [model(tokens, tokens, mask, labels=tokens + 1).mean() for mask in masks]
    losses[0].backward()
    weight = model.module.decoder.layers[0].mlp.linear_fc1.weight
    before = weight.detach().clone()
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    optimizer.step()
    return [loss.item() for loss in losses], before, weight.detach()


@pytest.mark.releases
def test_megatrons_defaults_train_with_no_seeded_tracker():
    (losses, before, after), (_, other, _) = run_ranks(2, train_as_a_framework).results
    assert len(set(losses)) == 1  # Transformer Engine reads no mask under `causal`.
    assert not before.equal(other)
    assert (after - before).abs().min() > 0.01


def seeded_by_megatron():
    from megatron.core import mpu, tensor_parallel
    from megatron.training.initialize import _set_random_seed

    torch.distributed.init_process_group("nccl")
    mpu.initialize_model_parallel()
    draws = []
    for seed in (1, 2, 1):
        _set_random_seed(seed)
        with tensor_parallel.get_cuda_rng_tracker().fork():
            draws.append(torch.rand(()).item())
    return draws


def test_set_random_seed_seeds_the_tracker():
    ((first, second, third),) = run_ranks(1, seeded_by_megatron).results
    assert first == third != second


@pytest.mark.parametrize("kind", [dict, lambda **options: Namespace(**options)])
def test_repatch_sets_options_of_later_configs(kind):
    from megatron.core.optimizer import OptimizerConfig

    frameworks.repatch(kind(context_parallel_algo="ulysses_cp_algo", lr=3, use_fused_mhc=False))
    frameworks.repatch(kind(recompute_norm=True, swap_optimizer=True, lora_alpha=32))
    config = new_config()
    assert (config.context_parallel_algo, config.recompute_norm) == ("ulysses_cp_algo", True)
    optimizer = OptimizerConfig(use_distributed_optimizer=True, bf16=True)
    # From 0.21 on, Megatron completes a config only as it builds the optimizer.
    getattr(optimizer, "finalize_optimizer_config", lambda: None)()
    assert optimizer.swap_optimizer


@pytest.mark.parametrize(
    "options",
    [{"optimizer_selection": "fused_ema_adamw"}, {"pre_tockens": 128}, {"noop_layers": "0"}],
)
def test_repatch_refuses_what_would_change_results(options):
    (name,) = options
    with pytest.raises(AdapterError, match=name.replace("_", ".")):
        frameworks.repatch(options | {"recompute_norm": True})
    assert not new_config().recompute_norm

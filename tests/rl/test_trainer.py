"""Losses and gradients against the plain formulas on transformers, under each layout."""

import random
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file

from mindspeed_adapter.rl import options
from mindspeed_adapter.rl.batching import share
from mindspeed_adapter.rl.objective import Trajectory
from mindspeed_adapter.rl.trainer import Trainer
from mindspeed_adapter.rl.weights import Publisher
from tests.rl.formulas import BASE, TEMPERATURE, load, plain_loss, scores
from tests.support import npu
from tests.support.ranks import run_ranks
from tests.support.rl import rl_flags

GSPO = {"advantage_estimator": "gspo", "eps_clip": 0.02, "eps_clip_high": 0.05}
EVERYTHING = GSPO | {"use_tis": True, "tis_clip_low": 0.8, "tis_clip": 1.3, "entropy_coef": 0.2}
EVERYTHING |= {"kl_loss_type": "low_var_kl", "kl_loss_coef": 0.3}
LOSSES = [
    {},
    GSPO,
    {"use_tis": True, "kl_loss_coef": 0.5},
    {"kl_loss_type": "k2", "kl_loss_coef": 0.5},
    {"kl_loss_type": "k3", "kl_loss_coef": 0.01, "entropy_coef": 0.3},
    EVERYTHING,
]
PACKINGS = [
    {"use_dynamic_batch_size": False},
    {"max_tokens_per_gpu": 9, "balance_data": True},  # Some samples are longer than that.
    {"max_tokens_per_gpu": 1000},
]


@pytest.fixture(scope="module")
def cases(model):
    """Samples with old and reference log-probabilities that reach every clip."""
    theirs, draws, found = load(model), random.Random(0), []
    torch.manual_seed(0)
    for prompt, response in [(3, 9), (1, 1), (17, 2), (2, 0), (4, 14), (5, 5), (2, 7), (6, 3)]:
        sample = Trajectory(
            draws.choices(range(25), k=prompt + response), prompt, [], draws.gauss()
        )
        now = scores(theirs, sample)[0].detach()
        old = now + 0.2 * torch.randn(response)
        sample.engine = (old + 0.6 * torch.randn(response)).tolist()
        found.append((sample, old, now + 1.5 * torch.randn(response)))
    return found


@pytest.fixture(scope="module")
def expected(model, cases, tmp_path_factory):
    """Each loss, and its gradient under the checkpoint's names."""
    found = []
    for changes in LOSSES:
        theirs, folder = load(model), tmp_path_factory.mktemp("gradient")
        (loss := plain_loss(theirs, cases, Namespace(**BASE | changes))).backward()
        for parameter in theirs.parameters():
            parameter.data = parameter.grad
        theirs.save_pretrained(folder)
        gradients = load_file(folder / "model.safetensors")
        found.append((loss.item(), {n: x for n, x in gradients.items() if "e_score" not in n}))
    return found


def differentiate(flags, cases, runs):
    """On each rank: log-probabilities, weights, and each run's metrics and gradients."""
    from megatron.core import mpu

    args = options.parse(flags)
    trainer = Trainer(args)
    publisher = Publisher(args, trainer.model)
    weights = {name: x.clone() for name, x in publisher.tensors()}
    samples = [sample for sample, _, _ in cases]
    old, ref = ({id(case[0]): case[column].cuda() for case in cases} for column in (1, 2))
    parameters = [p for chunk in trainer.model for p in chunk.parameters()]
    results, original = [], vars(args).copy()
    for changes in runs:
        vars(args).update(original | BASE | changes)
        own = share(args, [len(s.tokens) for s in samples])[mpu.get_data_parallel_rank()]
        packs = [[samples[index] for index in pack] for pack in own]
        metrics = trainer.backward(packs, old, ref)
        # The distributed optimizer leaves each rank only its shard of the sum.
        for chunk in trainer.model:
            for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
                ranks = group.intra_distributed_optimizer_instance_group
                for whole in (bucket.grad_data for bucket in group.buckets):
                    shard = whole.chunk(ranks.size())[ranks.rank()].clone()
                    torch.distributed.all_gather_into_tensor(whole, shard, ranks)
        held = [p.data for p in parameters]
        for parameter in parameters:
            parameter.data = parameter.main_grad
        results.append((metrics, {name: x.clone() for name, x in publisher.tensors()}))
        for parameter, data in zip(parameters, held, strict=True):
            parameter.data = data
    found = trainer.log_probabilities(packs)
    return {i: found[id(s)] for i, s in enumerate(samples) if id(s) in found}, weights, results


def differentiate_in_lane(*args):
    found = differentiate(*args)
    assert all(npu.calls[f"npu_{x}"] for x in ("fusion_attention_grad", "grouped_matmul"))
    return found


def assert_matches(model, cases, expected, ranks, layout, runs, in_lane=False):
    flags = f"--fp32 --rollout-temperature {TEMPERATURE} --use-dynamic-batch-size {layout}"
    flags = rl_flags(model, ranks, "--max-tokens-per-gpu 24 --loss-chunk-size 7", flags)
    changes = [LOSSES[loss] | packing for loss, packing in runs]
    run, work = (npu.run_on_npu, differentiate_in_lane) if in_lane else (run_ranks, differentiate)
    outcome = run(ranks, work, flags, cases, changes).results

    theirs = load(model)
    scored = {index: x for found, _, _ in outcome for index, x in found.items()}
    for index, (sample, _, _) in enumerate(cases):
        torch.testing.assert_close(scored[index], scores(theirs, sample)[0], atol=1e-5, rtol=0)
    weights = {name: x for _, found, _ in outcome for name, x in found.items()}
    stored = load_file(model / "model.safetensors")
    draft = f"model.layers.{theirs.config.num_hidden_layers}."
    assert weights.keys() == {name for name in stored if not name.startswith(draft)}
    assert all(torch.equal(x, stored[name]) for name, x in weights.items())
    for number, (index, _) in enumerate(runs):
        loss, gradients = expected[index]
        ours = {name: x for _, _, results in outcome for name, x in results[number][1].items()}
        for _, _, results in outcome:
            assert results[number][0]["loss"] == pytest.approx(loss, abs=1e-5)
            assert 0 < results[number][0]["clipped"] < 7 / 8
        torch.testing.assert_close({n: ours[n] for n in gradients}, gradients, atol=1e-5, rtol=0)


@pytest.mark.releases
def test_each_loss_matches_its_formula_under_any_packing(model, cases, expected):
    runs = [(loss, {}) for loss in range(len(LOSSES))] + [(-1, each) for each in PACKINGS]
    assert_matches(model, cases, expected, 1, "", runs)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "--context-parallel-size 2"),
        (2, "--overlap-grad-reduce"),
        (
            4,
            "--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 "
            "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1 "
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        ),
        pytest.param(
            4,
            "--context-parallel-size 2 --expert-model-parallel-size 4 --moe-grouped-gemm",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["cp2", "dp2", "tp2-pp2-ep2", "cp2-dp2-ep4"],
)
def test_layouts_change_nothing(model, cases, expected, ranks, layout):
    runs = [(0, {}), (1, {}), *((-1, each) for each in PACKINGS)]
    assert_matches(model, cases, expected, ranks, layout, runs)


@pytest.mark.ci
def test_the_npus_operators_change_nothing(model, cases, expected):
    layout = "--context-parallel-size 2 --expert-model-parallel-size 2 --moe-grouped-gemm"
    runs = [(-1, each) for each in PACKINGS]
    assert_matches(model, cases, expected, 2, layout, runs, in_lane=True)

"""Offloaded, swapped and precision-aware optimizers against the ordinary one."""

import copy
import itertools
import re
from unittest import mock

import pytest
import torch

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.optim.precision_aware import _round_in_turn
from tests.optim.launches import assert_same, late_side_stream, state_of, train_in_turn
from tests.optim.test_reuse_step import build, step
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import LLAMA, TINY, losses, run_launcher, words

AWARE = {"use_precision_aware_optimizer": True}
HOST = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0}
OVERLAPPED = HOST | {"overlap_cpu_optimizer_d2h_h2d": True}
SWAP = {"swap_optimizer": True}
UNPINNED = {"optimizer_offload_fraction": 0.001, "pin_cpu_grads": False, "pin_cpu_params": False}
PLACEMENTS = [AWARE, HOST, OVERLAPPED, OVERLAPPED | UNPINNED, SWAP]
COMMON = [
    {},
    {"dtype": torch.float32, "bf16": False},
    {"dtype": torch.float16, "bf16": False, "fp16": True, "loss_scale": 8.0},
    {"fp32_grads": False, "clip_grad": 0.0, "log_num_zeros_in_grad": True},
    {"use_fused_adamw": False, "decoupled_weight_decay": False},
]


def make(**options):
    return build(False, use_distributed_optimizer=True, **options)


def assert_twins(*twins):
    assert_same(*(state_of([model], optimizer) for model, optimizer in twins))


def compare_steps():
    for common, placement in itertools.product(COMMON, PLACEMENTS):
        twins = make(**common), make(**common, **placement)
        for seed, scale in enumerate([1.0, 1e-4]):  # Clipped, and not.
            for group in twins[0][1].param_groups + twins[1][1].param_groups:
                group["lr"] /= 2
            with late_side_stream() as queued:
                assert step(*twins[0], seed, scale) == step(*twins[1], seed, scale)
            assert bool(queued) == (placement not in (AWARE, HOST))
            assert_twins(*twins)


def reload_and_move():
    for common, placement in itertools.product(COMMON[:2], (AWARE, OVERLAPPED, SWAP)):
        twins = make(**common), make(**common, **placement)
        for model, optimizer in twins:
            step(model, optimizer, 0)
            for param in model.parameters():
                param.data.normal_()
            if not common:  # Megatron leaves this out in fp32.
                optimizer.reload_model_params()
            step(model, optimizer, 1)
            state = {name: torch.randn(p.shape) for name, p in model.module.named_parameters()}
            optimizer.reload_model_params(state_dict={"model": state})
        twins[1][1].offload_to_cpu()
        twins[1][1].restore_from_cpu()
        assert step(*twins[0], 2) == step(*twins[1], 2)
        assert_twins(*twins)


def half_moments():
    """They are the ordinary optimizer's, were it to round its own after each step."""
    halves = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
    for placement in (AWARE, OVERLAPPED, SWAP):
        twins = make(), make(**placement, **halves)
        for seed in range(2):
            assert step(*twins[0], seed) == step(*twins[1], seed)
            for state in twins[0][1].optimizer.state.values():
                _round_in_turn(state["exp_avg_sq"], seed + 1)
                for moment in state.values():
                    moment.copy_(moment.bfloat16())
            assert_twins(*twins)
        saved, loaded = twins[1], make(**placement, **halves)
        loaded[0].load_state_dict(saved[0].state_dict())
        loaded[1].load_state_dict(copy.deepcopy(saved[1].state_dict()))
        state = saved[1].chained_optimizers[0].get_parameter_state_dp_zero()
        loaded[1].chained_optimizers[0].load_parameter_state_from_dp_zero(state)
        assert step(*saved, 2) == step(*loaded, 2)
        assert_twins(saved, loaded)
        for state in loaded[1].optimizer.state.values():
            assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.bfloat16


@pytest.mark.parametrize("target", [0.0, 3.0])
def test_a_bf16_second_moment_follows_a_slow_decay(target):
    exact = rounded = torch.linspace(1, 2, 64).bfloat16().float()
    for number in range(1, 2001):
        exact, rounded = (0.999 * x + 0.001 * target for x in (exact, rounded))
        _round_in_turn(rounded, number)
        assert torch.equal(rounded, rounded.bfloat16().float())
    # Each value wanders by a few of bf16's steps of 0.8%. Rounded to the nearest, none would move.
    assert (rounded / exact).mean().item() == pytest.approx(1, abs=0.01)
    assert (rounded / exact).std() < 0.03


def refusals():
    for options, message in [
        (HOST | SWAP, "Remove one of the two"),
        (SWAP | {"optimizer": "sgd"}, "needs --optimizer adam"),
        (SWAP | {"swap_optimizer_times": 0}, "at least 1"),
        (HOST | {"optimizer_offload_fraction": 1.5}, "between 0 and 1"),
        (AWARE | {"main_params_dtype": torch.float16}, "--main-params-dtype .* Use fp32"),
        (AWARE | {"exp_avg_sq_dtype": torch.uint8}, "--exp-avg-sq-dtype .* Use fp32 or bf16"),
    ]:
        with pytest.raises(AdapterError, match=message):
            make(**options)
    with (
        mock.patch.dict("sys.modules", apex=mock.Mock()),
        pytest.raises(AdapterError, match="Apex"),
    ):
        make(**SWAP)


def from_python():
    for check in (compare_steps, reload_and_move, half_moments, refusals):
        check()


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_steps_reloads_and_refusals_from_python(ranks):
    run_ranks(ranks, from_python)


OFFLOAD = "--optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer"
NO_GLOO = "--disable-gloo-group --ckpt-format torch"


def test_the_loop_and_checkpoints_move_between_placements(data_flags, tmp_path):
    common = words(TINY, LLAMA, data_flags, "--bf16 --use-distributed-optimizer --log-params-norm")
    common += words(
        """--num-experts 2 --moe-router-topk 2 --expert-model-parallel-size 2 --clip-grad 0.1
        --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000 --lr-decay-style linear
        --weight-decay 0.1 --save-interval 1"""
    )
    a, b, c = (tmp_path / name for name in "abc")
    launches = [
        ("--dist-ckpt-optim-fully-reshardable --save", a),
        (OFFLOAD, "--async-save --save", b),
        ("--swap-optimizer --ckpt-step 1 --load", a, NO_GLOO, "--save", c),
        (OFFLOAD, "--optimizer-offload-fraction 0.5 --ckpt-step 2 --load", b),
        ("--ckpt-step 2 --load", b),
        (NO_GLOO, "--ckpt-step 2 --load", c),
        ("--train-iters 1 --finetune --load", a),
        (OFFLOAD, "--train-iters 1 --finetune --load", a),
        ("--o2-optimizer --o2-gradient",),
    ]
    outcome = run_ranks(2, train_in_turn, [words(common, *each) for each in launches])
    for first, *rest, tuned, tuned_offloaded, halves in outcome.results:
        for each in rest:
            assert_same(first.state, each.state)
        assert_same(tuned.state, tuned_offloaded.state)
        assert (first.dtypes, halves.dtypes) == ({torch.float32}, {torch.bfloat16})
        assert [each.has_gloo for each in rest] == [True, False, True, True, False]
    logs = outcome.log.split("next launch")[-len(launches) :]
    assert [min(losses(log)) for log in logs[:6]] == [1, 1, 2, 3, 3, 3]
    assert len({re.findall(r"grad norm: .*? params norm: \S+", log)[-1] for log in logs[:6]}) == 1
    assert losses(logs[-1]) == pytest.approx(losses(logs[0]), rel=2**-8)


def test_every_problem_is_named_at_launch(data_flags):
    flags = """--hccl-op-mode cp:2;ring:1 --disable-gloo-group
        --distrib-optim-fully-reshardable-mem-efficient --profile --profile-step-end 3
        --profile-ranks 1 --pytorch-profiler-collect-chakra
        --fp16 --o2-gradient --swap-optimizer --exp-avg-dtype fp8"""
    problems = r"(?s)'ring:1'.*over gloo.*above the start.*ranks has \[1\].*chakra"
    problems += r".*Add --bf16.*distributed-optimizer\. Pass.*grads-in-fp32.*dtype fp8 needs"
    with pytest.raises(RankFailed, match=problems):
        run_ranks(1, run_launcher, words(TINY, data_flags, flags))

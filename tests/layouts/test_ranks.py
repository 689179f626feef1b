"""What ranks must agree on, and what they must not."""

import re

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.layouts.compare import assert_same, observe
from tests.layouts.table import BALANCING, BASE, MOE, QUICK
from tests.support.layouts import CP2, EP2, PP2, SP2
from tests.support.ranks import run_ranks
from tests.support.training import losses, pretrain, run_launcher, try_each, words


def test_experts_start_apart_and_within_their_scale(data_flags):
    flags = words(BASE, data_flags, MOE, "--use-cpu-initialization")
    (seen,) = run_ranks(1, observe, flags).results
    weights = {name: x for (when, name), x in seen.items() if when == "initial" and x.dim() > 1}
    assert len({x.numpy().tobytes() for x in weights.values()}) == len(weights) > 20
    for name, x in weights.items():
        std = (
            0.05 if re.search("linear_(proj|fc2)", name) else 0.1
        )  # Over the root of 2 x 2 layers.
        assert x.std().item() == pytest.approx(std, rel=0.2), name


def test_lora_starts_alike(data_flags, tmp_path):
    flags = words(BASE, data_flags, MOE)
    pretrain(1, flags, "--save-interval 2 --save", tmp_path)
    lora = words("--lora-target-modules linear_fc1 --lora-r 2 --finetune --load", tmp_path)
    assert_same(words(flags, lora), [(4, f"{EP2} {PP2}")])


def scales(flags):
    found = []

    @wrap("megatron.core.optimizer.optimizer:ChainedOptimizer.step", reason="A probe.")
    def overflow_in_turn(original, self):
        # The first step overflows in the dense weights alone, and the second in the experts'.
        for each in self.chained_optimizers[len(found) : len(found) + 1]:
            each.float16_groups[0][0].main_grad.fill_(torch.inf)
        result = original(self)
        found.append([each.get_loss_scale().item() for each in self.chained_optimizers])
        return result

    run_launcher(flags)
    return found


def test_experts_and_dense_weights_share_a_loss_scale(data_flags):
    flags = "--fp16 --initial-loss-scale 64 --hysteresis 1 --train-iters 3"
    results = run_ranks(2, scales, words(BASE, data_flags, MOE, EP2, flags)).results
    assert results == [[[32, 32], [16, 16], [16, 16]]] * 2


def masks(flags):
    found = []

    @wrap("megatron.core.fusions.fused_bias_dropout:_bias_dropout_add_func", reason="A probe.")
    def record(original, *args, **kwargs):
        found.append(tuple(torch.rand(4).tolist()))
        return original(*args, **kwargs)

    run_launcher(flags)
    return found


@pytest.mark.parametrize("layout", [CP2, pytest.param(SP2, marks=pytest.mark.slow)])
def test_no_two_ranks_share_a_dropout_mask(data_flags, layout):
    flags = words(BASE, data_flags, layout, "--hidden-dropout 0.1 --eval-iters 0")
    drawn = [x for each in run_ranks(4, masks, flags).results for x in each]
    assert len(set(drawn)) == len(drawn) > 16


def padded_at_the_end(flags):
    @wrap("megatron.core.models.gpt.gpt_model:GPTModel.forward", reason="A script's own mask.")
    def pad(original, self, input_ids, *args, **kwargs):
        padding = (torch.arange(input_ids.shape[1]) >= 12).expand_as(input_ids).contiguous()
        return original(self, input_ids, *args, padding_mask=padding, **kwargs)

    run_launcher(flags)


@pytest.mark.slow
def test_a_script_may_give_a_padding_mask(data_flags):
    bias = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    assert len(losses(run_ranks(1, padded_at_the_end, words(BASE, data_flags, MOE, bias)).log)) == 2


def test_padding_to_a_capacity_gives_one_ranks_gradients_under_tp(data_flags):
    padded = "--moe-pad-expert-input-to-capacity --moe-token-dispatcher-type alltoall"
    layout = "--tensor-model-parallel-size 2 --sequence-parallel"
    assert_same(words(BASE, data_flags, QUICK["capacity"][0], padded), [(2, layout)])


def test_2d_tensor_parallelism_gives_one_ranks_gradients(data_flags):
    layout = "--tensor-model-parallel-size 2 --tp-2d --tp-y 2 --enable-overlap-ag-with-matmul"
    assert_same(words(BASE, data_flags, MOE), [(2, layout)])  # Experts need sequence parallelism.


def test_what_would_depend_on_the_layout_is_refused(data_flags):
    capacity = f"{CP2} --moe-expert-capacity-factor 1 --moe-token-dispatcher-type alltoall"
    bias = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
    causes = {
        f"{capacity} --moe-pad-expert-input-to-capacity {bias}": "would drop other tokens under TP",
        f"{capacity} --moe-token-drop-policy position": "would drop other tokens under TP or CP",
        f"{BALANCING} global_aux_loss": "changes with DP",
        "--rampup-batch-size 4 4 16": "Megatron ignores it",
        "--openai-gelu": "ignores it",
        "--save-tokens-per-expert-interval 2": "needs Transformer Engine",
    }
    common = words(BASE, data_flags, MOE)
    outcomes = run_ranks(2, try_each, common, list(map(words, causes))).results[0]
    for cause, (_, message) in zip(causes.values(), outcomes, strict=True):
        assert cause in message

"""DualPipeV and early recomputation train as transformers does, and do what their flags say."""

import functools
import re
from collections import Counter
from unittest import mock

import pytest
import torch

from mindspeed_adapter.patching import wrap
from tests.flags.test_pipeline import BLOCK, BY_RANK
from tests.support import deepseek, llama, parity
from tests.support.layouts import CHEAP, CP2, EP2, FULL, GROUPED, INTERLEAVED, OVERLAPS, PP2, SP2
from tests.support.ranks import run_ranks
from tests.support.training import words

V = "--schedules-method dualpipev"
DETACH, ADVANCE = "--dualpipev-dw-detach", "--recompute-in-advance"
HIDDEN = f"{EP2} {GROUPED} --moe-fb-overlap"
PREDICTING = {"balancing": "seq_load_balancing_loss", "depths": 2}


@functools.cache
def longer(build, batch, **options):
    """A reference with enough micro-batches for the schedule's steady state."""
    length = mock.patch.object(deepseek, "LENGTH", 24)  # It divides among context-parallel ranks.
    with mock.patch.object(parity, "GLOBAL_BATCH", batch), length:
        return build.__wrapped__(**options)


def train_and_watch(expected, flags):
    """What parity finds, and counts: of each layer's passes, and of what the schedule did."""
    from mindspeed_adapter.parallel import turns
    from mindspeed_adapter.training import schedule

    seen, finish, switch = Counter(), schedule.Run.finish, turns.switch

    @wrap("megatron.core.transformer.transformer_layer:TransformerLayer.forward", reason="A probe.")
    def count(original, self, *args, **kwargs):
        is_late = torch._C._current_graph_task_id() != -1
        seen["in backward" if is_late else self.layer_number] += 1
        return original(self, *args, **kwargs)

    def count_deferred(run, action):
        seen["deferred"] += len(run.deferred[action[1:]])
        finish(run, action)

    def count_switches(*failure):
        seen["switches"] += bool(turns._suspended)
        switch(*failure)

    schedule.Run.finish, turns.switch = count_deferred, count_switches
    return *parity.train_and_compare(expected, flags), +seen


def match(expected, ranks, *flags, run=run_ranks):
    """Each rank's counts, and the log."""
    batch = f"--global-batch-size {len(expected.samples) // parity.STEPS}"
    outcome = run(ranks, train_and_watch, expected, words(*flags, batch))
    errors, names, seen = zip(*outcome.results, strict=True)
    assert all(x <= parity.FP32[kind] for each in errors for kind, (x, _) in each.items()), errors
    assert any("loss" in each for each in errors) and set().union(*names) == expected.final.keys()
    masks = torch.stack([sample["loss_mask"] for sample in expected.samples]).view(parity.STEPS, -1)
    means = (expected.losses.view_as(masks) * masks).sum(1) / masks.sum(1)
    assert logged(outcome.log, "lm loss") == pytest.approx(means.tolist(), rel=1e-5)
    return seen, outcome.log


def logged(log, name):
    return [float(x) for x in re.findall(rf"\| {name}: (\S+) \|", log)]


def test_a_dense_model_lies_in_a_v():
    seen, _ = match(llama.reference(), 2, PP2, V)
    assert seen == ({1: 12, 4: 12}, {2: 12, 3: 12})


@pytest.mark.releases
def test_split_gradients_of_a_tied_model_with_empty_stages():
    layout = "--pipeline-model-parallel-size 3 --num-layers 6 --noop-layers 1,5"
    seen, _ = match(longer(llama.reference, 14, tied=True), 3, layout, V, DETACH, OVERLAPS, CHEAP)
    assert [each.keys() - {"deferred"} for each in seen] == [{1}, {4}, {2, 3}]
    assert all(each["deferred"] for each in seen), seen


@pytest.mark.parametrize(
    "flags",
    [
        f"{HIDDEN} {DETACH} {FULL} {OVERLAPS}",
        pytest.param(f"{HIDDEN} {CHEAP} --moe-zero-memory level0", marks=pytest.mark.slow),
        pytest.param(f"{EP2} {GROUPED} {DETACH}", marks=pytest.mark.slow),
        pytest.param(f"{HIDDEN} {SP2} --expert-tensor-parallel-size 1", marks=pytest.mark.slow),
        pytest.param(f"{HIDDEN} {CP2} {DETACH} --swap-attention", marks=pytest.mark.slow),
        pytest.param(f"{HIDDEN} {BLOCK} 1 {ADVANCE}", marks=pytest.mark.slow),
    ],
)
def test_experts_auxiliary_losses_and_prediction(flags):
    expected, losses = longer(deepseek.trained, 20, **PREDICTING)
    layout = f"{PP2} --num-layers 8 --noop-layers 3,5,6,7 --seq-aux {deepseek.SPEC}"
    seen, log = match(expected, 4, layout, V, flags)
    assert all(bool(each["switches"]) == ("fb-overlap" in flags) for each in seen)
    for name, values in losses.items():
        wanted = torch.tensor(values).view(parity.STEPS, -1).mean(1)
        assert logged(log, name) == pytest.approx(wanted.tolist(), rel=1e-5), name


@pytest.mark.releases
def test_recomputation_comes_before_backward_and_spares_the_last_stage():
    seen, _ = match(llama.reference(tied=True), 2, INTERLEAVED, BLOCK, "1", ADVANCE, OVERLAPS)
    assert seen == ({1: 24, 3: 24}, {2: 24, 4: 12})


@pytest.mark.parametrize(
    "flags",
    [
        f"{INTERLEAVED} --swap-attention --recompute-num-layers 2 {BY_RANK} --recompute-norm",
        pytest.param(
            f"{INTERLEAVED} --swap-attention --recompute-num-layers 1", marks=pytest.mark.slow
        ),
        pytest.param(f"{PP2} {BLOCK} 2 --variable-seq-lengths", marks=pytest.mark.slow),
    ],
)
def test_other_recomputation_in_advance(flags):
    match(llama.reference(), 2, flags, ADVANCE)


def test_a_bubble_takes_the_passes_that_do_not_fit():
    seen, _ = match(llama.reference(), 2, INTERLEAVED, "--recompute-in-bubble")
    assert seen == ({1: 18, 3: 12}, {2: 12, 4: 12})


def count_routings(expected, flags):
    seen = Counter()

    @wrap("megatron.core.transformer.moe.router:TopKRouter.forward", reason="A probe.")
    def count(original, self, *args, **kwargs):
        seen[self.layer_number] += 1
        return original(self, *args, **kwargs)

    errors, _ = parity.train_and_compare(expected, flags)
    assert all(x <= parity.FP32[kind] for kind, (x, _) in errors.items()), errors
    return seen


def test_zero_memory_counts_the_layers_of_a_whole_rank():
    memory = "--moe-zero-memory level1 --moe-zero-memory-num-layers 1"
    hints = "--moe-allgather-overlap-comm --moe-zerc --moe-unperm2-mem-optim"
    flags = words(INTERLEAVED, deepseek.SPEC, memory, hints)
    # The first layer is dense, and uses up its rank's count.
    assert run_ranks(2, count_routings, deepseek.reference(), flags).results == [
        {3: 12},
        {2: 24, 4: 12},
    ]

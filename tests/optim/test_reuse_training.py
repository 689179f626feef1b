"""`--reuse-fp32-param` in Megatron's own loop, and through its checkpoints."""

import re

import pytest
import torch

from mindspeed_adapter.optim.adam import FusedAdam
from mindspeed_adapter.optim.remainders import split_of
from mindspeed_adapter.patching import wrap
from tests.optim.masters import merged, rounded, same_bits, snapshot, values_of
from tests.support.layouts import PP2
from tests.support.parity import named_globally
from tests.support.ranks import RankFailed, run_ranks
from tests.support.training import LLAMA, TINY, losses, run_launcher, words

REUSE = "--reuse-fp32-param"
TIED = LLAMA.replace("--untie-embeddings-and-output-weights", "")
DISTRIBUTED = "--use-distributed-optimizer"
OVERLAPS = f"{DISTRIBUTED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000"
EXPERTS = "--num-experts 2 --moe-router-topk 2"


def train_and_watch(flags):
    """Returns this rank's snapshots: at the start, and after each step's weights are gathered.

    An ordinary Adam shadows every split master, and must agree with it before and after each step.
    """
    from megatron.core import mpu

    seen, shadows, held = {}, {}, {}

    def look(when):
        def label(name):  # Each rank numbers its own experts from 0.
            return f"{name} {mpu.get_expert_model_parallel_rank()}" if "experts" in name else name

        named = [(label(name), param) for (name, _), param in named_globally(held["chunks"])]
        seen[when] = snapshot(held["optimizer"], named)

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="A probe.")
    def start(original, *args, **kwargs):
        held["chunks"], held["optimizer"], scheduler = original(*args, **kwargs)
        look("start")
        return held["chunks"], held["optimizer"], scheduler

    @wrap("megatron.training.training:train", reason="A probe.")
    def end(original, *args, **kwargs):
        try:
            return original(*args, **kwargs)
        finally:
            look("end")

    @wrap("mindspeed_adapter.optim.adam:FusedAdam.update", reason="A probe.")
    def shadow(original, self, group, params):
        masters = [master for master in params if split_of(master)]
        for master in masters:
            if master not in shadows:
                moments = {k: v.flatten().clone() for k, v in self.state[master].items()}
                shadows[master] = FusedAdam([values_of(master)]), moments
            adam, moments = shadows[master]
            (twin,) = adam.param_groups[0]["params"]
            assert same_bits(twin, values_of(master))
            twin.grad, adam.state[twin] = master.grad.flatten(), moments
            original(adam, group, [twin])
        original(self, group, params)
        for master in masters:
            assert same_bits(shadows[master][0].param_groups[0]["params"][0], values_of(master))
        if REUSE not in flags:  # Ties are rare, and are where the two roundings part.
            for master in params:
                master.view(-1).view(torch.int32)[::7].bitwise_and_(-(2**16)).bitwise_or_(0x8000)

    run_launcher(flags)
    assert bool(shadows) == (REUSE in flags)
    return seen


@pytest.fixture
def train(data_flags):
    def run(ranks, *flags):
        outcome = run_ranks(ranks, train_and_watch, words(TINY, TIED, data_flags, "--bf16", *flags))
        start, end = (merged([x[when] for x in outcome.results]) for when in ("start", "end"))
        if REUSE in flags:
            for tensors in [*start.values(), *end.values()]:
                assert same_bits(tensors["weight"], rounded(tensors["master"]))
        return start, end, outcome.log

    return run


def assert_same(left, right, kinds=("master", "exp_avg", "exp_avg_sq")):
    assert left.keys() == right.keys()
    assert [(n, k) for n in left for k in kinds if not same_bits(left[n][k], right[n][k])] == []


LAYOUTS = {
    "plain, DP2, bf16 gradients": (2, "--overlap-grad-reduce --grad-reduce-in-bf16"),
    "experts at DP1, the rest at DP2": (2, f"{OVERLAPS} {EXPERTS} --expert-model-parallel-size 2"),
    "tied across interleaved PP2 x DP2, gathers during the step": (
        4,
        f"""{OVERLAPS} {PP2} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1
        --global-batch-size 8 --overlap-param-gather-with-optimizer-step --ckpt-format torch""",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_and_the_logged_norm(train, layout):
    start, end, log = train(*LAYOUTS[layout], REUSE, "--log-params-norm")
    assert not any(same_bits(start[name]["master"], end[name]["master"]) for name in end)
    norm = torch.cat([tensors["master"] for tensors in end.values()]).double().norm().item()
    assert float(re.findall(r"params norm: (\S+)", log)[-1]) == pytest.approx(norm, abs=6e-4)


FORMATS = {
    "plain, torch": "--ckpt-format torch",
    "plain, torch_dist": "--ckpt-format torch_dist",
    "distributed, torch": f"{OVERLAPS} --ckpt-format torch",
    "distributed, DP-reshardable": f"{OVERLAPS} {EXPERTS}",
    "distributed, fully reshardable": f"{DISTRIBUTED} --dist-ckpt-optim-fully-reshardable",
}


@pytest.mark.parametrize("form", FORMATS)
def test_resume_with_the_flag_toggled_on_another_number_of_ranks(train, tmp_path, form):
    flags = words(FORMATS[form], "--save-interval 9 --exit-interval 1")
    flags += ["--save", tmp_path, "--load", tmp_path]
    _, first, _ = train(2, REUSE, flags)
    resumed, second, _ = train(1, flags)
    assert_same(resumed, first)
    resumed, _, log = train(2, REUSE, flags)
    assert_same(resumed, second)
    assert list(losses(log)) == [3]
    assert not all(same_bits(resumed[name]["weight"], second[name]["weight"]) for name in second)


@pytest.mark.releases
def test_resume_from_a_background_save_is_bit_exact(train, tmp_path):
    flags = (REUSE, OVERLAPS, "--train-iters 4")
    _, whole, _ = train(2, *flags, "--async-save --save-interval 2 --save", tmp_path)
    _, resumed, log = train(2, *flags, "--ckpt-step 2 --load", tmp_path)
    assert list(losses(log)) == [3, 4]
    assert_same(resumed, whole)


def test_weights_alone_and_mindspeeds_rearranged_masters(train, tmp_path):
    flags = (REUSE, DISTRIBUTED, "--ckpt-format torch")
    _, saved, _ = train(1, *flags, "--exit-interval 1 --save-interval 9 --save", tmp_path)
    (path,) = tmp_path.glob("*/*/model_optim_rng.pt")
    state = torch.load(path, weights_only=False)
    del state["args"].saves_ordinary_masters  # What tells MindSpeed's arguments from ours.
    torch.save(state, path)
    with pytest.raises(RankFailed, match=r"MindSpeed wrote .* --no-load-optim"):
        train(1, *flags, "--load", tmp_path)
    for way in ("--finetune", "--no-load-optim", "--no-load-optim --load-main-params-from-ckpt"):
        start, _, _ = train(1, *flags, way, "--exit-interval 1 --load", tmp_path)
        assert all(same_bits(start[n]["master"], saved[n]["weight"].float()) for n in saved)


def test_every_conflict_is_named_at_launch(data_flags):
    with pytest.raises(RankFailed, match=r"(?s)needs --bf16.*--optimizer sgd"):
        run_ranks(1, run_launcher, words(TINY, data_flags, REUSE, "--optimizer sgd"))

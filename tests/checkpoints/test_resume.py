"""A resumed run is the run that was never stopped."""

import os
import subprocess
import sys

import pytest
import torch

from mindspeed_adapter.patches import STOCK_VARIABLE
from tests.checkpoints.jobs import DISTRIBUTED, DROPOUT, assert_same_weights, entries, tracker
from tests.support.layouts import PP2, TP2
from tests.support.ranks import free_port
from tests.support.training import losses, words

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
SLOW = pytest.mark.slow
# The pairs that run every time hold each pair of format, optimizer and precision.
SAME_LAYOUT = [
    (1, "--ckpt-format torch"),
    (2, f"--ckpt-format torch {DISTRIBUTED} --bf16"),
    (2, f"--ckpt-format torch_dist --bf16 {TP2} --sequence-parallel"),
    (2, f"--ckpt-format torch_dist {DISTRIBUTED}"),
    pytest.param(2, f"--ckpt-format torch --bf16 {PP2}", marks=SLOW),
    pytest.param(4, f"--ckpt-format torch {DISTRIBUTED} {TP2}", marks=SLOW),
    pytest.param(2, f"--ckpt-format torch_dist {PP2} --verify-integrity", marks=SLOW),
    pytest.param(
        2, f"--ckpt-format torch_dist {DISTRIBUTED} --fp16 --initial-loss-scale 256", marks=SLOW
    ),
    pytest.param(
        4,
        f"--ckpt-format torch_dist {DISTRIBUTED} --bf16 {PP2} --num-layers 4 --async-save "
        "--num-layers-per-virtual-pipeline-stage 1 --overlap-grad-reduce --overlap-param-gather "
        "--global-batch-size 8 --ckpt-assume-constant-structure --ckpt-fully-parallel-load",
        marks=SLOW,
    ),
]


@pytest.mark.parametrize(("ranks", "flags"), SAME_LAYOUT)
def test_resume_is_bit_exact_with_dropout(train, tmp_path, ranks, flags):
    whole = train(ranks, flags, DROPOUT, "--save", tmp_path, "--save-interval 2")
    assert (tracker(tmp_path), entries(tmp_path)) == ("4", ["iter_0000002", "iter_0000004"])
    resumed = train(ranks, flags, DROPOUT, "--load", tmp_path, "--ckpt-step 2")
    assert resumed.losses == {step: whole.losses[step] for step in (3, 4)}
    assert_same_weights(resumed, whole)


def test_dropout_differs_without_the_random_state(train, tmp_path):
    whole = train(1, DROPOUT, "--save", tmp_path, "--save-interval 2")
    resumed = train(1, DROPOUT, "--load", tmp_path, "--ckpt-step 2 --no-load-rng")
    assert resumed.losses[3] != whole.losses[3]


def assert_continues(found, whole):
    # Step 4 follows an update, so it shows the optimizer's state as well as the weights.
    assert found == pytest.approx({step: whole[step] for step in (3, 4)}, abs=1e-5)


@pytest.mark.releases
def test_flat_optimizer_state_resumes_under_another_dp_only(train, tmp_path):
    whole = train(2, DISTRIBUTED, "--save", tmp_path, "--save-interval 2")
    load = ["--load", tmp_path, "--ckpt-step", 2]
    assert_continues(train(1, DISTRIBUTED, load).losses, whole.losses)
    error = train.error(2, DISTRIBUTED, TP2, load)
    assert "saved at TP1 PP1 and this run has TP2" in error
    assert RESHARDABLE in error
    assert "saved with --use-distributed-optimizer" in train.error(1, load)


@SLOW
def test_torch_format_resumes_under_another_dp(train, tmp_path):
    whole = train(2, DISTRIBUTED, "--ckpt-format torch --save-interval 2 --save", tmp_path)
    assert_continues(train(1, DISTRIBUTED, "--ckpt-step 2 --load", tmp_path).losses, whole.losses)


# Small buckets, so that padding lies between them.
BUCKETS = f"{DISTRIBUTED} {RESHARDABLE} --overlap-grad-reduce --ddp-bucket-size 3000"


@pytest.mark.releases
def test_optimizer_state_resumes_under_another_ep(train, tmp_path):
    flags = f"{BUCKETS} --num-experts 4 --moe-token-dispatcher-type alltoall --global-batch-size 8"
    flags += " --moe-grouped-gemm --expert-model-parallel-size"
    whole = train(2, flags, 2, "--save", tmp_path, "--save-interval 2")
    load = ["--load", tmp_path, "--ckpt-step", 2]
    assert_continues(train(4, flags, 4, load).losses, whole.losses)
    assert "--no-load-optim" in train.error(1, flags, 1, load)


@pytest.mark.releases
@pytest.mark.parametrize("optimizer", [BUCKETS, pytest.param("", marks=SLOW)])
def test_resume_under_another_tp_and_pp(train, tmp_path, optimizer):
    flags = f"{optimizer} --padded-vocab-size 512"
    whole = train(2, flags, TP2, "--save", tmp_path, "--save-interval 2")
    resumed = train(2, flags, PP2, "--load", tmp_path, "--ckpt-step 2")
    assert_continues(resumed.losses, whole.losses)


def test_another_platforms_random_state_is_left_out(train, tmp_path):
    flags = ["--ckpt-format", "torch", *DROPOUT.split()]
    train(1, flags, "--save", tmp_path, "--save-interval 2 --exit-interval 2")
    path = tmp_path / "iter_0000002/mp_rank_00/model_optim_rng.pt"
    state = torch.load(path, weights_only=False)
    philox = torch.zeros(16, dtype=torch.uint8)
    for entry in state["rng_state"]:
        entry["cuda_rng_state"] = philox
        entry["rng_tracker_states"] = dict.fromkeys(entry["rng_tracker_states"], philox)
    torch.save(state, path)
    resumed = train(1, flags, "--load", tmp_path)
    assert "random state is another platform's" in resumed.log
    assert_same_weights(resumed, train(1, flags, "--load", tmp_path, "--no-load-rng"))


STOCK = """
    --transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-rope-fusion --no-persist-layer-norm --no-bias-swiglu-fusion --no-bias-dropout-fusion
"""


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--ckpt-format torch", marks=SLOW),
        pytest.param(f"--ckpt-format torch_dist {DISTRIBUTED}", marks=pytest.mark.ci),
    ],
)
def test_checkpoints_move_to_stock_layers_and_back(train, tmp_path, flags):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    flags = words(flags, "--train-iters 6 --save-interval 2")
    train(1, flags, "--exit-interval 2 --save", ours)
    # Without Transformer Engine or Apex, stock Megatron's Adam reads neither's optimizer state.
    load = words("--no-load-optim --load", ours)
    whole = train(1, flags, load).losses
    command = words([sys.executable], "-m mindspeed_adapter.pretrain_gpt", train.flags, flags)
    command += words(STOCK, load, "--exit-interval 4 --save", theirs)
    environ = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", STOCK_VARIABLE: "1"}
    environ = os.environ | environ | {"MASTER_PORT": str(free_port())}
    stock = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=200)
    assert stock.returncode == 0, stock.stderr
    found = losses(stock.stdout) | train(1, flags, "--load", theirs).losses
    assert list(found) == [3, 4, 5, 6]
    assert found == pytest.approx(whole, abs=1e-5)
    command[2] = "mindspeed_adapter.posttrain_gpt"
    tuning = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=200)
    assert tuning.returncode and f"Unset {STOCK_VARIABLE}" in tuning.stderr

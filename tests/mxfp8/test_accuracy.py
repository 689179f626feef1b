"""Emulated MXFP8 learns real text as bf16 does. `pytest -s` prints the figures."""

from itertools import batched
from statistics import mean

import pytest

from tests.mxfp8.test_training import MXFP8, REUSE
from tests.support.training import LLAMA, losses, pretrain

RUN = f"""
    {LLAMA} --num-layers 2 --hidden-size 128 --num-attention-heads 4 --ffn-hidden-size 256 --bf16
    --seq-length 64 --max-position-embeddings 64 --micro-batch-size 8 --global-batch-size 8
    --train-iters 300 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --lr-warmup-iters 30
    --log-interval 1 --eval-iters 0 --num-workers 0 --no-one-logger
"""


@pytest.mark.slow
def test_the_loss_stays_within_one_percent_of_bf16s(data_flags):
    wanted, found = (
        list(losses(pretrain(1, RUN, data_flags, more)).values())
        for more in ("", f"{MXFP8} {REUSE}")
    )
    worst = max(abs(ours / plain - 1) for ours, plain in zip(found, wanted, strict=True))
    # One step's loss is noisy: two runs that differ only by rounding drift apart.
    ours, plain = ([*map(mean, batched(steps, 10))] for steps in (found, wanted))
    drift = max(abs(a / b - 1) for a, b in zip(ours, plain, strict=True))
    print(f"first {wanted[0]:.3f}, last ten {plain[-1]:.4f} and {ours[-1]:.4f}")
    print(f"worst ten steps {drift:.2%}, worst step {worst:.2%}")
    assert len(wanted) == 300 and plain[-1] < 0.6 * wanted[0]
    assert 0 < drift < 0.01

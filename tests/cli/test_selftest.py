import os
from unittest import mock

import torch

from mindspeed_adapter import cli
from mindspeed_adapter.diagnostics import operators
from tests.support.ranks import run_ranks

SELFTEST = ["selftest", "--seq-length", "32"]


def test_operators_and_collectives_pass_on_three_ranks():
    outcome = run_ranks(3, cli.main, SELFTEST)
    assert outcome.results == [0, 0, 0], outcome.log
    for name in ("swiglu", "adamw", "all_to_all, uneven", "send and receive", "speed-up"):
        assert name in outcome.log


def with_faults_on_rank_1():
    def wrong_gradient(x):
        return operators.formulas.swiglu(x + 0.01 * (x - x.detach()))

    def broken_all_reduce(tensor, *args, real=torch.distributed.all_reduce):
        real(tensor, *args)
        tensor[0] += 1

    if os.environ["RANK"] == "1":
        operators.swiglu = wrong_gradient
        operators.rope = mock.Mock(side_effect=RuntimeError("no such kernel"))
        torch.distributed.all_reduce = broken_all_reduce
    return cli.main(SELFTEST)


def test_a_fault_on_one_rank_fails_every_rank_by_name():
    outcome = run_ranks(2, with_faults_on_rank_1)
    assert outcome.results == [1, 1]
    assert "rank 1: swiglu in float32: MISMATCH" in outcome.log
    assert "rank 1: rope in float32: FAILED: no such kernel" in outcome.log
    assert "rank 1: all_reduce SUM in bfloat16: MISMATCH" in outcome.log
    assert "rank 0:" not in outcome.log


def test_a_length_past_the_limit_is_refused(capsys):
    assert cli.main(["selftest", "--seq-length", "100000"]) == 1
    assert "16 to 8192" in capsys.readouterr().err

"""What the NPU path moves, waits for and launches, and the kernels that keep that low."""

import os
import re
from unittest import mock

import pytest
import torch

from benchmarks import counted
from mindspeed_adapter import cli
from mindspeed_adapter.layers.router import route
from mindspeed_adapter.ops import dispatch, top_k
from mindspeed_adapter.ops.geglu import geglu
from mindspeed_adapter.ops.linear import add_product
from mindspeed_adapter.ops.mxfp8 import Matrix
from mindspeed_adapter.ops.rms_norm import add_rms_norm
from mindspeed_adapter.parallel import mc2
from tests.npu import jobs
from tests.support.npu import calls, run_on_npu
from tests.support.training import run_launcher, words


@pytest.mark.across
def test_the_counts():
    """The targets are 1,900 and 9,000 MiB, 1.5 times each floor, and these waits."""
    rows = counted.measure()
    assert {row["count"]: row["value"] for row in rows} == {
        "llama, MiB a layer": 1880,
        "embedding, output layer and loss, MiB": 8625,
        "deepseek, MiB a layer": 8334,
        "mamba, MiB a layer": 13427,
        "packed micro-batch under TP, waits": 0,
        "packed micro-batch under TP, launches": 160,
        "micro-batch with one MoE layer, waits": 1,
        "micro-batch with one MoE layer, launches": 193,
    }
    assert all(row["value"] <= 1.5 * row["floor"] for row in rows if row["floor"])


def waits_of(flags):
    """The operators that wait in a second micro-batch."""
    job = words(jobs.COMMON, counted.JOB, flags, "--global-batch-size")
    one, two = (run_on_npu(2, run_launcher, [*job, n]).cann[0].waits for n in ("4", "8"))
    return list(two - one)


@pytest.mark.parametrize(
    "flags",
    [f"{jobs.LLAMA} {jobs.CP2} {jobs.PACKED}", f"{jobs.MAMBA} {jobs.TP2} {jobs.PACKED}"],
    ids=["ring", "Mamba"],
)
@pytest.mark.ci
def test_other_packed_jobs_never_wait(flags):
    assert waits_of(flags) == []


@pytest.mark.parametrize(
    ("chip", "choice", "kernel"),
    [("A2", "auto", "grouped_matmul_add_"), ("A5", "auto", "addmm_"), ("A2", "addmm", "addmm_")],
)
def test_each_chip_accumulates_with_its_kernel(chip, choice, kernel):
    flags = words(jobs.COMMON, counted.JOB, jobs.LLAMA, "--train-iters 1")
    flags += ["--gradient-accumulation-kernel", choice]
    (log,) = run_on_npu(1, run_launcher, flags, chip=chip).cann
    found = {name: n for name, n in log.operators.items() if re.search("addmm_|matmul_add", name)}
    # Four linear layers in each of two, and the output layer, for two micro-batches.
    assert [(name.endswith(kernel), n) for name, n in found.items()] == [(True, 18)]


@pytest.mark.parametrize("flag", ["", jobs.UPDATE])
def test_the_rings_update_kernel_runs_only_when_asked_for(flag):
    flags = words(jobs.COMMON, counted.JOB, jobs.LLAMA, jobs.CP2, flag, "--train-iters 1")
    log, _ = run_on_npu(2, run_launcher, flags).cann
    assert bool(log.operators["npu.npu_ring_attention_update"]) == bool(flag)


def test_mc2_trains_as_the_chunks_do_on_the_cpu(data_flags):
    wide = "--hidden-size 512 --ffn-hidden-size 512 --num-layers 1 --bf16 --use-ascend-mc2"
    flags = words(
        jobs.COMMON, data_flags, jobs.LLAMA, jobs.TP2, wide, "--kv-channels 128 --lr 1e-4"
    )
    (log, _) = jobs.assert_as_on_the_cpu(2, lambda _: flags, ["A2"]).cann
    fused = [
        log.operators[f"npu.npu_{x}"] for x in ("all_gather_base_mm", "mm_reduce_scatter_base")
    ]
    # A micro-batch has three column layers' forward passes, and both passes of two row layers.
    assert fused == [4 * (3 + 2), 4 * 2]


@pytest.mark.npu
def test_outside_their_limits_the_kernels_are_not_called():
    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype).npu()

    calls.clear()
    with mock.patch.object(dispatch, "_log_once"):
        add_product(
            total := ones(2, 65536, dtype=torch.float32), "auto", ones(3, 2), ones(3, 65536)
        )
        assert total.cpu().unique().tolist() == [4]
        assert geglu(ones(0, 4)).shape == (0, 2)
        _, normed = add_rms_norm(ones(2, 4), ones(2, 4, dtype=torch.float32), ones(4).float(), 0.0)
        assert normed.cpu().unique().tolist() == [1]
        shapes = [(8, 2, 4, 2), (4096, 2, 1, 1), (260, 2, 65, 1), (64, 6, 4, 2)]
        assert not any(top_k.is_usable(ones(1, experts), *rest) for experts, *rest in shapes)
        operands = [(ones(2, 255), 2), (ones(2, 65535), 2), (ones(2, 256).float(), 2)]
        operands += [(ones(2, 256), 3), (ones(2, 256), 16)]
        assert not any(mc2.is_usable(rows, rows.t(), ranks) for rows, ranks in operands)
        assert top_k.is_usable(ones(1, 256), 8, 8, 4)
        assert mc2.is_usable(ones(2, 256), ones(256, 2), 8)
        assert not mc2.is_usable(ones(2, 256), Matrix(ones(256, 2)), 8)
    assert {name for name in calls if name.startswith("npu_")} == {"npu_rms_norm"}


@pytest.mark.npu
@pytest.mark.parametrize("kind", ["none", "quantile_balancing", "replay"])
def test_the_router_leaves_to_megatron_what_the_kernel_cannot_do(kind):
    config = mock.Mock(moe_router_load_balancing_type=kind, fix_router=False, norm_topk_prob=False)
    twice = torch.zeros(3, 2, dtype=torch.long).npu()
    upstream = mock.Mock(return_value=(torch.ones(3, 2).npu(), twice))
    options = {"score_function": "sigmoid", "router_replay": kind == "replay"}
    _, routing_map = route(upstream, config, torch.randn(3, 8).npu(), 2, **options)
    assert upstream.called == (kind != "none")
    assert hasattr(routing_map, "top_indices") == (kind != "replay")


def test_selftest_names_the_faster_of_each_pair_of_kernels():
    outcome = run_on_npu(2, cli.main, ["selftest", "--seq-length", "16", "--time"])
    assert outcome.results == [0, 0], outcome.log
    assert outcome.log.count("use this") == 3
    assert all(x in outcome.log for x in ("kernel addmm", "attention-update", "--use-ascend-mc2"))


def settings_of_a_launch(flags, environ):
    from megatron.training.arguments import parse_and_validate_args

    os.environ.pop("TASK_QUEUE_ENABLE")
    with mock.patch("sys.argv", ["launch", *flags]), mock.patch.dict(os.environ, environ):
        args = parse_and_validate_args()
        variables = [os.environ.get(x) for x in ("TASK_QUEUE_ENABLE", "PYTORCH_NPU_ALLOC_CONF")]
    return (
        args.moe_grouped_gemm,
        args.moe_permute_fusion,
        args.moe_token_dispatcher_type,
        *variables,
    )


@pytest.mark.parametrize(
    ("flags", "environ", "wanted"),
    [
        ("", {}, (True, True, "alltoall", "2", "expandable_segments:True")),
        (
            "--no-moe-grouped-gemm --no-moe-permute-fusion",
            {"TASK_QUEUE_ENABLE": "1", "PYTORCH_ALLOC_CONF": ""},
            (False, False, "allgather", "1", None),
        ),
    ],
)
def test_the_fast_paths_are_defaults_that_a_user_can_refuse(flags, environ, wanted):
    job = words(jobs.COMMON, counted.JOB, "--num-experts 4 --disable-bias-linear", flags)
    assert run_on_npu(1, settings_of_a_launch, job, environ).results == [wanted]

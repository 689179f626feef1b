"""Small training jobs that between them reach every layer, layout and optimizer.

A new family or feature joins the lane by a row of `JOBS`.
"""

import re
from typing import NamedTuple

import pytest
import torch
from megatron.training import get_args

from mindspeed_adapter.patching import wrap
from tests.support import deepseek, llama, mamba, moe, parity
from tests.support.layouts import CP2, FULL, PP2
from tests.support.npu import run_on_npu
from tests.support.ranks import run_ranks
from tests.support.releases import run_on_release
from tests.support.training import TINY, run_launcher

MAIN = "mindspeed_adapter.training.gpt:main"
# Relative, in half precision: the kernels round at other places than the portable operators do.
LOSS_BOUND, NORM_BOUND = 1e-3, 1e-2
# Of one tensor. Rounding may send a token to another expert, which moves that one's gradient by a
# quarter. A gradient that is lost, negated, doubled or halved is off by a half or more.
GRADIENT_BOUND = 0.4

COMMON = f"{TINY} --attention-dropout 0 --hidden-dropout 0 --lr 3e-3 --train-iters 2"
LLAMA = f"{llama.FLAGS} --num-layers 2"
MOE = moe.FLAGS
DEEPSEEK = f"""
    {deepseek.SPEC} {deepseek.FLAGS} {deepseek.YARN_FLAGS} {deepseek.EXPERT_FLAGS} --num-layers 2
"""
MAMBA = f"{mamba.FLAGS} --mamba-num-groups 2 --num-layers 2"
DELTA = """
    --full-attention-interval 2 --linear-num-key-heads 2 --linear-num-value-heads 4 --qk-layernorm
    --linear-key-head-dim 8 --linear-value-head-dim 8 --linear-chunk-size 4 --apply-layernorm-1p
"""
OSS = """
    --num-layers 2 --num-experts 4 --moe-router-topk 4 --quick-geglu --glu-linear-offset 1
    --swiglu-limit 7 --softmax-type learnable --window-size 5,0 --window-attn-skip-freq 2
    --position-embedding-type rope --normalization RMSNorm --moe-token-dispatcher-type alltoall
"""
# At the widths of the NPU's kernels. Adam would turn a new indexer's rounding into other choices.
SPARSE = """
    --enable-dsa-indexer --index-topk 6 --index-n-heads 16 --q-lora-rank 16 --kv-lora-rank 512
    --qk-pos-emb-head-dim 64 --indexer-loss-coeff 0
"""
# Larger weights make the streams differ as in a wide model. Equal ones give their head no gradient.
V4 = """
    --kv-compress --enable-mhc --enable-dsa-indexer --compress-ratios 3 4 --index-topk 99
    --index-n-heads 4 --q-lora-rank 16 --qk-head-dim 16 --o-groups 2 --o-lora-rank 8 --hc-mult 2
    --sliding-window-size 5 --n-hash-layers 1 --first-k-dense-replace -1 --swiglu-limit 10
    --position-embedding-type deepseek4 --rope-factor 2 --original-seq-len 8 --init-method-std 0.2
    --use-fused-mhc --use-triton-mhc
"""

TP2 = "--tensor-model-parallel-size 2 --sequence-parallel"
EP2 = "--expert-model-parallel-size 2"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
GROUPED = "--moe-grouped-gemm --gemm-gradient-accumulation-fusion"
PACKED = "--reset-attention-mask --reset-position-ids"
CHEAP = "--recompute-norm --recompute-activation-function --loss-chunk-size 12"
OFFLOAD = """
    --use-distributed-optimizer --use-precision-aware-optimizer --optimizer-cpu-offload
    --overlap-cpu-optimizer-d2h-h2d
"""
UPDATE = "--use-fused-ring-attention-update"
BALANCED = "--moe-router-load-balancing-type aux_loss"
FP16 = "--fp16 --initial-loss-scale 1024"


class Job(NamedTuple):
    ranks: int
    flags: str


JOBS = {
    "GPT": Job(
        1,
        f"{FP16} --use-cpu-initialization --log-params-norm --log-num-zeros-in-grad --eval-iters 1",
    ),
    "Llama": Job(2, f"{LLAMA} --bf16 {SHARDED} --reuse-fp32-param {CHEAP} --num-workers 1"),
    "Llama, TP": Job(2, f"{LLAMA} --bf16 {TP2} --use-ascend-coc {PACKED} --npu-deterministic"),
    "Llama, PP": Job(
        2,
        f"""{LLAMA} --bf16 {PP2} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1
        --swap-attention --use-distributed-optimizer --swap-optimizer""",
    ),
    "Llama, ring": Job(2, f"{LLAMA} --bf16 {CP2} {PACKED} {OFFLOAD} {FULL} {UPDATE}"),
    "Llama, Ulysses": Job(2, f"{LLAMA} {FP16} {CP2} --context-parallel-algo ulysses_cp_algo"),
    "Llama, all-gather": Job(
        2, f"{LLAMA} --bf16 {CP2} --context-parallel-algo kvallgather_cp_algo --window-size 5,0"
    ),
    "Llama, unfused": Job(
        1,
        f"""{LLAMA} --bf16 --no-use-fused-rmsnorm --no-use-fused-swiglu --no-use-fused-adamw
        --no-use-fused-rotary-pos-emb --no-use-flash-attn --no-use-fused-cross-entropy""",
    ),
    "MoE": Job(
        2, f"{MOE} --bf16 {EP2} --moe-token-dispatcher-type allgather --no-moe-grouped-gemm"
    ),
    "MoE, all-to-all": Job(
        2,
        f"{MOE} {FP16} {EP2} {GROUPED} --no-moe-permute-fusion {BALANCED}",
    ),
    "MoE, padded": Job(
        2, f"{MOE} --bf16 {EP2} --moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity"
    ),
    "DeepSeek": Job(
        2, f"{DEEPSEEK} --bf16 {EP2} {CP2} {GROUPED} --moe-alltoall-overlap-comm --mtp-num-layers 1"
    ),
    "DeepSeek, TP": Job(2, f"{DEEPSEEK} {FP16} {TP2} {GROUPED} --moe-permute-fusion {CHEAP}"),
    "Qwen3.5": Job(2, f"{LLAMA} {DELTA} --bf16 {CP2} {PACKED}"),
    "GPT-OSS": Job(2, f"{OSS} --bf16 {CP2} {PACKED} {GROUPED}"),
    "DeepSeek-V3.2": Job(2, f"{DEEPSEEK} {SPARSE} --bf16 {TP2} {GROUPED} {PACKED}"),
    "DeepSeek-V4": Job(2, f"{DEEPSEEK} {V4} --bf16 {EP2} {CP2} {GROUPED} --mtp-num-layers 1"),
    "Mamba": Job(2, f"{MAMBA} --bf16 {CP2} {PACKED}"),
    "Mamba, hybrid": Job(2, f"{MAMBA} {FP16} {TP2} --num-layers 3 --hybrid-layer-pattern M*-"),
}


class Rank(NamedTuple):
    first: list  # Its weights,
    last: list
    gradients: dict  # and those of the first step that it is to update.


def train(flags, main=MAIN, initial=None):
    """On one rank. `initial` has the first weights, for each rank."""
    found = Rank([], [], {})

    @wrap("megatron.training.training:setup_model_and_optimizer", reason="The same start.")
    def start_alike(original, *args, **kwargs):
        chunks, optimizer, scheduler = original(*args, **kwargs)
        found.last.extend(weight.data for chunk in chunks for weight in chunk.parameters())
        # Each platform has its own random numbers.
        if initial is not None and not get_args().iteration:
            own = initial[torch.distributed.get_rank()]
            for weight, values in zip(found.last, own, strict=True):
                weight.copy_(values)
            optimizer.reload_model_params()
        found.first.extend(weight.to("cpu", copy=True) for weight in found.last)

        def keep_gradients_and_step():
            del optimizer.step
            for where, weight in parity.named_globally(chunks):
                if weight.requires_grad:
                    owned = weight.main_grad.flatten()[parity.reduced_range(optimizer, weight)]
                    found.gradients[where] = owned.to("cpu", copy=True).float()
            return optimizer.step()

        optimizer.step = keep_gradients_and_step
        return chunks, optimizer, scheduler

    run_launcher(flags, main)
    return found


def assert_as_on_the_cpu(
    ranks, flags, chips=("A2", "A5"), main=MAIN, loss_bound=LOSS_BOUND, releases=()
):
    """Returns the last chip's outcome. `flags(platform)` may name folders of its own."""
    cpu = run_ranks(ranks, train, flags("cpu"), main)
    for release in releases:
        other = run_on_release(release, ranks, train, flags(release), main)
        # Some releases log a 0 for a balancing loss that is off.
        logged = [{k: x for k, x in figures(run.log).items() if x} for run in (other, cpu)]
        assert logged[0] == logged[1] != {}, (release, logged)
        for found, wanted in zip(other.results, cpu.results, strict=True):
            torch.testing.assert_close(found.last, wanted.last, atol=0, rtol=0)
    for chip in chips:
        lane = run_on_npu(
            ranks, train, flags(chip), main, [x.first for x in cpu.results], chip=chip
        )
        assert_same_figures(lane.log, cpu.log, loss_bound)
        assert_same_gradients(lane.results, cpu.results)
    return lane


def assert_same_gradients(ranks, others):
    """Tensor by tensor, since a small one hardly moves the loss or the norm."""
    errors = {}
    for where in {where for rank in others for where in rank.gradients}:
        found, wanted = (
            torch.cat([rank.gradients[where] for rank in side if where in rank.gradients])
            for side in (ranks, others)
        )
        errors[where] = ((found - wanted).norm() / wanted.norm().clamp(1e-30)).item()
    assert errors and all(error < GRADIENT_BOUND for error in errors.values()), errors


def assert_same_figures(log, other, loss_bound):
    found, wanted = figures(log), figures(other)
    assert found.keys() == wanted.keys() and len(wanted) >= 4
    for (iteration, name), value in wanted.items():
        if "indexer" in name:  # A difference of nearly equal logs. Its gradients are compared.
            continue
        bound = NORM_BOUND if name == "grad norm" else loss_bound
        assert found[iteration, name] == pytest.approx(value, rel=bound), (found, wanted)


def figures(log):
    """{(iteration, name): value} of the losses and gradient norms that were logged."""
    return {
        (int(iteration), name): float(value)
        for iteration, line in re.findall(r"iteration +(\d+)/ *\d+ \|(.*)", log)
        for name, value in re.findall(r"\| ([\w ]*loss|grad norm): (\S+)", line)
    }

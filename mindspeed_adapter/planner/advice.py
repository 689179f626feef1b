"""The flags that would free the most memory, found by planning the job again with each."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter.planner.stage import Stage
from mindspeed_adapter.planner.workers import trace_all

SHOWN = 5
# A flag is not tried if what it shrinks, nor shown if what it saves, is less of the peak than this.
SMALL = 0.02


def advise(words: list[str], stages: list[Stage]) -> list[dict[str, Any]]:
    """Savings are the fullest stage's. A change that validation refuses is left out."""
    fullest = max(stages, key=lambda stage: stage.peak)
    args, jobs, changes = fullest.args, [], []
    for flags in _candidates(
        args, {k for k, x in fullest.memory.items() if x > SMALL * fullest.peak}
    ):
        # A longer pipeline has other stages, and one of its ends is the fullest.
        for index in (0, -1) if "--pipeline" in flags else (stages.index(fullest),):
            jobs.append(([*words, *flags.split()], args.world_size, index))
            changes.append(flags)
    peaks: dict[str, int] = {}
    for flags, result in zip(changes, trace_all(jobs), strict=True):
        peak = result.peak if isinstance(result, Stage) else fullest.peak
        peaks[flags] = max(peak, peaks.get(flags, 0))
    return [
        {"flags": flags, "saving": fullest.peak - peak, "total": peak}
        for flags, peak in sorted(peaks.items(), key=lambda item: item[1])[:SHOWN]
        if peak < (1 - SMALL) * fullest.peak
    ]


def _candidates(args: Namespace, large: set[str]) -> Iterator[str]:
    tp = args.tensor_model_parallel_size
    if not (args.bf16 or args.fp16):
        yield "--bf16"
    elif "gradients" in large and args.bf16 and args.accumulate_allreduce_grads_in_fp32:
        yield "--grad-reduce-in-bf16"
    if "optimizer" in large:
        sharding = "" if args.use_distributed_optimizer else "--use-distributed-optimizer "
        if sharding:
            yield sharding.strip()
        for flag in ("--reuse-fp32-param", "--swap-optimizer"):
            if not getattr(args, flag[2:].replace("-", "_"), True):
                yield flag if "reuse" in flag else sharding + flag
    if "activations" in large:
        if args.recompute_granularity != "full" or args.recompute_method != "uniform":
            yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        if not args.recompute_granularity and not args.recompute_activation_function:
            yield "--recompute-activation-function --recompute-norm"
        if not getattr(args, "swap_attention", True):
            yield "--swap-attention"
    if large & {"activations", "working"}:
        if not args.loss_chunk_size:
            yield "--loss-chunk-size 1024"
        if args.micro_batch_size > 1:
            yield f"--micro-batch-size 1 --global-batch-size {args.global_batch_size}"
        if tp > 1 and not args.sequence_parallel:
            yield "--sequence-parallel"
        if tokens := args.max_tokens_per_gpu:
            yield f"--max-tokens-per-gpu {tokens // 2}"
        else:
            yield f"--context-parallel-size {2 * args.context_parallel_size}"
    yield f"--tensor-model-parallel-size {2 * tp}" + " --sequence-parallel" * (
        not args.sequence_parallel
    )
    yield f"--pipeline-model-parallel-size {2 * args.pipeline_model_parallel_size}"
    if args.num_experts:
        yield f"--expert-model-parallel-size {2 * args.expert_model_parallel_size}"

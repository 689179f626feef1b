"""The flags that would free the most memory, found by planning the job again with each."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mindspeed_adapter.planner.communicators import BUFFER, default_buffers
from mindspeed_adapter.planner.stage import Stage
from mindspeed_adapter.planner.workers import trace_all

# Shares of the peak: the least that a part must be to try shrinking it, and the least saving shown.
WORTH_TRYING, WORTH_SHOWING = 0.05, 0.02
PIPELINE = "--pipeline-model-parallel-size"


def advise(words: list[str], stages: list[Stage]) -> list[dict[str, Any]]:
    """Savings are the fullest stage's. A change that validation refuses is left out."""
    fullest = max(stages, key=lambda stage: stage.peak)
    large = {part for part, size in fullest.memory.items() if size > WORTH_TRYING * fullest.peak}
    has_loss = fullest is stages[0 if fullest.args.schedules_method else -1]
    jobs, changes = [], []
    for flags in _candidates(fullest.args, large, has_loss):
        # A longer pipeline has other stages, and one of its ends is the fullest.
        for index in (0, -1) if PIPELINE in flags else (stages.index(fullest),):
            jobs.append(([*words, *flags.split()], fullest.args.world_size, index))
            changes.append(flags)
    peaks: dict[str, int] = {}
    for flags, result in zip(changes, trace_all(jobs), strict=True):
        peak = result.peak if isinstance(result, Stage) else fullest.peak
        peaks[flags] = max(peak, peaks.get(flags, 0))
    options: list[tuple[str, dict[str, str], int]] = [(x, {}, peak) for x, peak in peaks.items()]
    if half := default_buffers()[0] // 2:
        shrunk = (x for x in fullest.communicators if x.set_by == BUFFER)
        saving = sum(x.size - replace(x, buffer=half).size for x in shrunk)
        options.append(("", {BUFFER: str(half)}, fullest.peak - saving))
    return [
        {"flags": flags, "environment": environment, "saving": fullest.peak - peak, "total": peak}
        for flags, environment, peak in sorted(options, key=lambda option: option[2])
        if peak < (1 - WORTH_SHOWING) * fullest.peak
    ]


def _candidates(args: Namespace, large: set[str], has_loss: bool) -> Iterator[str]:
    if not (args.bf16 or args.fp16):
        yield "--bf16"
    elif "gradients" in large and args.bf16 and args.accumulate_allreduce_grads_in_fp32:
        yield "--grad-reduce-in-bf16"
    if "optimizer" in large:
        if not args.use_distributed_optimizer:
            yield "--use-distributed-optimizer"
        if not args.reuse_fp32_param:
            yield "--reuse-fp32-param"
        yield (
            "--use-distributed-optimizer " * (not args.use_distributed_optimizer)
            + "--swap-optimizer"
        )
    if "activations" in large and args.recompute_method != "uniform":
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
        if args.recompute_granularity != "full":
            yield "--recompute-activation-function --recompute-norm"
            yield "--swap-attention"
    tp = args.tensor_model_parallel_size
    if large & {"activations", "working"}:
        if has_loss and not args.loss_chunk_size:
            yield "--loss-chunk-size 1024"
        if args.micro_batch_size > 1:
            yield f"--micro-batch-size 1 --global-batch-size {args.global_batch_size}"
        if tp > 1 and not args.sequence_parallel:
            yield "--sequence-parallel"
        if args.max_tokens_per_gpu:
            yield f"--max-tokens-per-gpu {args.max_tokens_per_gpu // 2}"
        else:
            yield f"--context-parallel-size {2 * args.context_parallel_size}"
    yield (
        "--sequence-parallel " * (not args.sequence_parallel)
        + f"--tensor-model-parallel-size {2 * tp}"
    )
    yield f"{PIPELINE} {2 * args.pipeline_model_parallel_size}"
    if args.num_experts:
        yield f"--expert-model-parallel-size {2 * args.expert_model_parallel_size}"

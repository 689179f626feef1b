"""A job's plan, as plain data. docs/plan.md describes the fields."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.lora import model as lora
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.planner.advice import advise
from mindspeed_adapter.planner.stage import Stage
from mindspeed_adapter.planner.traffic import KINDS
from mindspeed_adapter.planner.workers import Job, trace_all

GROUPS = {
    "tensor": "TENSOR_MODEL_PARALLEL_GROUP",
    "pipeline": "PIPELINE_MODEL_PARALLEL_GROUP",
    "data": "DATA_PARALLEL_GROUP",
    "context": "CONTEXT_PARALLEL_GROUP",
    "expert": "EXPERT_MODEL_PARALLEL_GROUP",
    "expert_tensor": "EXPERT_TENSOR_PARALLEL_GROUP",
    "expert_data": "EXPERT_DATA_PARALLEL_GROUP",
}
# They act across micro-batches or steps, and a plan follows one micro-batch.
NOT_MODELLED = """
    overlap_moe_expert_parallel_comm defer_embedding_wgrad_compute step_batch_size_schedule
    num_microbatches_with_partial_activation_checkpoints dualpipev_dw_detach recompute_in_advance
    recompute_in_bubble
""".split()  # noqa: SIM905


def make_plan(words: list[str], world_size: int, device_memory: int | None) -> dict[str, Any]:
    """`words` are the launch flags. All sizes are in bytes."""
    stages = _traced([(words, world_size, 0)])
    first, args = stages[0], stages[0].args
    stages += _traced([(words, world_size, x) for x in range(1, args.pipeline_model_parallel_size)])
    if args.lora_target_modules:
        with swapped(lora, _seen=set().union(*(stage.lora_names for stage in stages))):
            alone: Any = SimpleNamespace(size=lambda: 1)
            lora._check_targets(args.lora_target_modules, alone)
    counts = sum((stage.parameters for stage in stages), Counter())
    is_tied = not args.untie_embeddings_and_output_weights
    padding = max(0, args.padded_vocab_size - args.vocab_size)
    algorithm = args.context_parallel_algo or " ".join(dict.fromkeys(args.cp_comm_type))
    fits = device_memory and all(stage.peak <= device_memory for stage in stages)
    return {
        "world_size": world_size,
        "micro_batches": first.micro_batches,
        "virtual_stages": args.virtual_pipeline_model_parallel_size or 1,
        "context_parallel_algo": algorithm if args.context_parallel_size > 1 else None,
        "groups": {
            kind: first.groups[name]
            for kind, name in GROUPS.items()
            if args.num_experts or not kind.startswith("expert")
        },
        "vocabulary": {
            "size": args.vocab_size,
            "padded_size": args.padded_vocab_size,
            "is_tied": is_tied,
            "is_assumed": "is_vocabulary_assumed" in args,
        },
        "parameters": {
            **{name: counts[name] for name in ("total", "trainable", "multi_token_prediction")},
            "vocabulary_padding": padding * args.hidden_size * (1 if is_tied else 2),
        },
        "stages": [_described(stage) for stage in stages],
        "device_memory": device_memory,
        "fits": fits,
        "advice": advise(words, stages) if fits is False else [],
        "notes": [*dict.fromkeys(first.notes), *_limits(args)],
    }


def _traced(jobs: list[Job]) -> list[Stage]:
    stages = []
    for result in trace_all(jobs):
        if isinstance(result, AdapterError):
            raise result
        stages.append(result)
    return stages


def _described(stage: Stage) -> dict[str, Any]:
    sent: dict[str, dict[str, int]] = {kind: {} for kind in (*KINDS, "other")}
    for (kind, collective), size in stage.sent.most_common():
        sent[kind][collective] = size
    return {
        "layers": stage.layers,
        "in_flight": stage.in_flight,
        "memory": stage.memory | {"total": stage.peak},
        "host_memory": stage.host_memory,
        "sent": sent,
        "communicators": [asdict(each) | {"size": each.size} for each in stage.communicators],
    }


def _limits(args: Namespace) -> Iterator[str]:
    if flags := [flag_of(x) for x in NOT_MODELLED if getattr(args, x, None)]:
        yield f"Not modelled: {', '.join(flags)}."
    if args.num_experts and not args.fix_router:
        yield "Every expert gets an equal share of the tokens here. A busier rank needs more."
    if args.rollout_batch_size:
        yield (
            "This is the RL trainer's step, with a full pack for each sample, which is the most "
            "traffic that it can have. Not modelled: rollouts, a reference model, and weight sync."
        )
    elif args.variable_seq_lengths:
        yield "Every sample has the full --seq-length here. Shorter ones need and send less."

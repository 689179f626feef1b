"""Tracing some training iterations, with torch_npu's profiler on an NPU and torch's on the CPU."""

import importlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from mindspeed_adapter import platforms
from mindspeed_adapter.messages import logger


def make_profiler(args: Namespace, warmup: int, active: int) -> Any:
    """It discards `warmup` steps, and writes the next `active` under `args.profile_save_path`."""
    api: Any = torch.profiler
    options = {"activities": [api.ProfilerActivity.CPU]}
    if platforms.current().name == "npu":
        api = importlib.import_module("torch_npu").profiler
        activities = [api.ProfilerActivity.NPU]
        if args.profile_with_cpu:
            activities.append(api.ProfilerActivity.CPU)
        metrics = "PipeUtilization" if args.profile_level in ("level1", "level2") else "AiCoreNone"
        details = api._ExperimentalConfig(
            profiler_level=getattr(api.ProfilerLevel, args.profile_level.capitalize()),
            aic_metrics=getattr(api.AiCMetrics, metrics),
            export_type=getattr(api.ExportType, args.profile_export_type.capitalize()),
            data_simplification=args.profile_data_simplification,
        )
        options = {"activities": activities, "experimental_config": details}
    return api.profile(
        schedule=api.schedule(wait=0, warmup=warmup, active=active, repeat=1),
        on_trace_ready=api.tensorboard_trace_handler(args.profile_save_path, f"rank-{args.rank}"),
        record_shapes=args.profile_record_shapes,
        with_stack=args.profile_with_stack,
        profile_memory=args.profile_with_memory,
        **options,
    )


@contextmanager
def tracing(args: Namespace, train_step: Callable) -> Iterator[Callable]:
    """Yield a `train_step` that is traced in the iterations asked for, as the log numbers them."""
    first, last = max(args.profile_step_start, args.iteration + 1), args.train_iters
    if args.profile_step_end != -1:
        last = min(last, args.profile_step_end - 1)
    if first > last:  # Not an error: a job is resumed with the flags that it began with.
        logger.warning("--profile: none of the iterations to trace is part of this run.")
        yield train_step
        return
    # torch_npu's profiler only prints its failures, and the run would end with no trace.
    Path(args.profile_save_path).mkdir(parents=True, exist_ok=True)
    profiler = None

    def step(*more: Any, **kwargs: Any) -> Any:
        nonlocal profiler
        number = kwargs["iteration"] + 1
        if number > last:
            stack.close()
        elif profiler is not None:
            profiler.step()
        elif number >= first - 1:
            start = max(first, number)  # Later, if --iterations-to-skip has passed over `first`.
            profiler = stack.enter_context(make_profiler(args, start - number, last - start + 1))
        return train_step(*more, **kwargs)

    with ExitStack() as stack:
        yield step

"""Each trace runs in a fork of this process, which only imports."""

import gc
import io
import logging
import multiprocessing
import os
import sys
import traceback
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from itertools import batched
from logging.handlers import BufferingHandler

import megatron.core.tokenizers.text  # noqa: F401  (Each fork would spend seconds on it.)
import torch

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import logger
from mindspeed_adapter.planner.stage import Stage, trace

AT_ONCE = min(3, os.cpu_count() or 1)  # With this process, under 4 GiB even if nothing is shared.

Job = tuple[list[str], int, int]  # The arguments of `trace`.


def trace_all(jobs: list[Job]) -> list[Stage | AdapterError]:
    gc.freeze()  # Otherwise a fork's first collection would copy every page.
    context, results = multiprocessing.get_context("fork"), []
    for batch in batched(jobs, AT_ONCE):
        with ExitStack() as stack:
            pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in batch]
            for future in [pool.submit(_quietly, x) for pool, x in zip(pools, batch, strict=True)]:
                try:
                    results.append(future.result())
                except BrokenExecutor:
                    results.append(AdapterError("The planner's process died. Please report it."))
    gc.unfreeze()
    return results


def _quietly(job: Job) -> Stage | AdapterError:
    """Of all that a launch prints, only the adapter's notices are kept."""
    logging.root.handlers = [logging.NullHandler()]
    logging.root.setLevel(logging.WARNING)
    logger.handlers = [notices := BufferingHandler(sys.maxsize)]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        try:
            stage = trace(*job)
        except AdapterError as error:
            return error
        except SystemExit:  # From the parser.
            cause = errors.getvalue().rpartition("error: ")[2].strip()
            return AdapterError(cause or "Pass --help to a launcher, which lists its flags.")
        except Exception as error:  # Some of Megatron's checks wait until the model is built.
            last = traceback.extract_tb(error.__traceback__)[-1]
            return AdapterError(
                f"The flags pass validation, but the first step fails: {str(error) or last.line} "
                f"({type(error).__name__} at {last.filename}:{last.lineno})"
            )
    stage.notes = [record.getMessage() for record in notices.buffer]
    return stage

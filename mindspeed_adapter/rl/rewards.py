"""Scoring responses in other processes, which can be ended when one takes too long."""

import asyncio
import inspect
import logging
import math
import multiprocessing
import os
import pkgutil
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from pebble import ProcessPool

from mindspeed_adapter.errors import AdapterError

WORKERS = 8


@dataclass
class Response:
    """What a reward function is given."""

    prompt: str
    response: str
    label: Any
    is_truncated: bool


class Rewards:
    def __init__(self, args: Namespace) -> None:
        self.path = args.custom_rm_path or f"mindspeed_adapter.rl.answers:{args.rm_type}"
        try:
            inspect.signature(pkgutil.resolve_name(self.path)).bind("args", "sample")
        except Exception as error:  # The user's module may raise anything.
            raise AdapterError(
                f"--custom-rm-path {self.path} must name a function(args, sample) that can be "
                f"imported: {error!r}."
            ) from error
        # Unpickling Megatron's own types would import it in every worker.
        plain = {
            k: x for k, x in vars(args).items() if type(x) in (str, int, float, bool, type(None))
        }
        self.args, self.timeouts = Namespace(**plain), 0
        self.pool = ProcessPool(
            min(WORKERS, max(1, (os.cpu_count() or 1) // 2)),
            initializer=_load,
            initargs=[self.path],
            context=multiprocessing.get_context("spawn"),
        )

    def score(self, responses: list[Response]) -> list[float]:
        calls = ([self.path, self.args, response] for response in responses)
        jobs = [self.pool.schedule(_call, call, timeout=self.args.rm_timeout) for call in calls]
        return [self._result(job) for job in jobs]

    def close(self) -> None:
        self.pool.stop()
        self.pool.join()

    def _result(self, job: Future) -> float:
        try:
            reward = float(job.result())
        except TimeoutError:
            self.timeouts += 1
            return 0.0
        except Exception as error:
            raise AdapterError(f"The reward function {self.path} failed: {error!r}.") from error
        if not math.isfinite(reward):
            raise AdapterError(f"The reward function {self.path} gave {reward}. It must be finite.")
        return reward


def _load(path: str) -> Callable:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that it has no time limit.
    return pkgutil.resolve_name(path)


def _call(path: str, args: Namespace, response: Response) -> Any:
    reward = _load(path)(args, response)
    return asyncio.run(reward) if inspect.iscoroutine(reward) else reward

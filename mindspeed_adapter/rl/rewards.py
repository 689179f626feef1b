"""Scoring responses. A plain function runs in another process, which can be ended if it is slow."""

import asyncio
import inspect
import logging
import multiprocessing
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pebble import ProcessPool

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.rl import answers, functions
from mindspeed_adapter.rl.engine.client import request
from mindspeed_adapter.rl.flags import plain
from mindspeed_adapter.rl.sample import Sample

WORKERS = 8
SECONDS = 10  # For a plain function, without --rm-timeout.
FLAG = "--custom-rm-path"


class Rewards:
    def __init__(self, args: Namespace) -> None:
        self.args, self.plain, self.timeouts = args, plain(args), 0
        self.custom = args.custom_rm_path and _load(args.custom_rm_path)
        is_async = inspect.iscoroutinefunction(self.custom)
        self.pool = ProcessPool(
            min(WORKERS, max(1, (os.cpu_count() or 1) // 2)),
            initializer=_load,  # Before any time limit starts.
            initargs=[(not is_async and args.custom_rm_path) or f"{answers.__name__}.math"],
            context=multiprocessing.get_context("spawn"),
        )

    async def score(self, sample: Sample) -> Any:
        if self.custom:
            return await self._call(self.args.custom_rm_path, self.custom, sample, 0.0)
        kind = sample.metadata.get("rm_type") or self.args.rm_type
        if kind != (kind := kind.removeprefix("boxed_")):
            sample = replace(sample, response=answers.last_boxed(sample.response) or "")
        function = remote_rm if kind == "remote_rm" else getattr(answers, kind)
        return await self._call(f"{function.__module__}.{kind}", function, sample, 0.0)

    async def score_group(self, samples: list[Sample]) -> list:
        path = self.args.custom_rm_path
        rewards = await self._call(path, self.custom, samples, [0.0] * len(samples))
        with functions.blaming(path):
            if len(rewards) != len(samples):
                raise AdapterError(
                    f"{path} gave {len(rewards)} rewards for {len(samples)} samples."
                )
        return list(rewards)

    def close(self) -> None:
        self.pool.stop()
        self.pool.join()

    async def _call(self, path: str, function: Callable, given: Any, if_late: Any) -> Any:
        args = self.args
        with functions.blaming(path):
            if inspect.iscoroutinefunction(function):
                # A time-out of the function's own is its failure, not a score.
                task = asyncio.ensure_future(function(args, given))
                try:
                    await asyncio.wait([task], timeout=args.rm_timeout or args.rollout_timeout)
                finally:
                    is_late = task.cancel()
                if not is_late:
                    return task.result()
            else:
                seconds = args.rm_timeout or SECONDS
                job = self.pool.schedule(_run, [path, self.plain, given], timeout=seconds)
                try:
                    return await asyncio.wrap_future(job)
                except TimeoutError:
                    pass
        self.timeouts += 1
        return if_late


async def remote_rm(args: Namespace, sample: Sample) -> Any:
    body = {"prompt": sample.prompt, "response": sample.response, "label": sample.label}
    return await request("POST", args.rm_url, None, 10, json=body)


def _load(path: str) -> Callable:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that it has no time limit.
    return functions.load(FLAG, path, "args", "sample")


def _run(path: str, args: Namespace, given: Any) -> Any:
    try:
        reward = _load(path)(args, given)
        return asyncio.run(reward) if inspect.iscoroutine(reward) else reward
    except TimeoutError as error:  # The pool's own means a score of 0.
        raise RuntimeError(repr(error)) from error

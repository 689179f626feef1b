"""A rollout's groups of samples: generated, scored and filtered."""

import asyncio
import copy
import inspect
import math
import random
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from tqdm import tqdm

from mindspeed_adapter import refused
from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.messages import dest_of
from mindspeed_adapter.rl import functions, rollout
from mindspeed_adapter.rl.engines import Engine
from mindspeed_adapter.rl.prompts import Prompt, take
from mindspeed_adapter.rl.rewards import Rewards
from mindspeed_adapter.rl.sample import DynamicFilterOutput, Sample

Group = list[Sample]
Figures = dict[str, float]
HOPELESS = 100  # Groups that a rollout may drop, for each that it needs.


class Collector:
    """It is made before any device is taken, and given its `engines` later."""

    engines: list[Engine]

    def __init__(self, args: Namespace, tokenizer: Any) -> None:
        # Functions that were written for slime ask after flags that are refused here.
        unset = {dest_of(x.flag): None for _, row in refused.rows(refused.OF_SLIME) for x in row}
        self.args = args = Namespace(**unset | vars(args) | rollout.ROUTER)
        self.tokenizer, self.rewards = tokenizer, Rewards(args)
        self.generate: Callable = rollout.generate
        self.filter: Callable = lambda args, samples: True
        if path := args.custom_generate_function_path:
            flag = "--custom-generate-function-path"
            self.generate = functions.load(flag, path, "args", "sample", "sampling_params")
            if not inspect.iscoroutinefunction(self.generate):
                raise AdapterError(f"{flag} {path} must be defined with `async def`.")
        if path := args.dynamic_sampling_filter_path:
            self.filter = functions.load("--dynamic-sampling-filter-path", path, "args", "samples")

    async def collect(self, prompts: list[Prompt], start: int) -> tuple[list[Group], int, Figures]:
        """The first groups to finish and pass the filter, the prompts now taken, and figures."""
        args, wanted, taken = self.args, self.args.rollout_batch_size, start
        seed = args.rollout_seed if args.rollout_shuffle else None
        # For the filter.
        params = sampling_params(args, is_trained=True)
        rollout.CONTEXT.set(
            rollout.Context(args, self.tokenizer, self.rewards, None, params, None, False)
        )
        kept: list[Group] = []
        pending: set[asyncio.Future[Group]] = set()
        dropped, before = Counter[str](), self.rewards.timeouts
        with _progress(wanted * args.n_samples_per_prompt) as bar:
            while len(kept) < wanted:
                while len(kept) + len(pending) < wanted:
                    for prompt in take(prompts, taken, args.over_sampling_batch_size, seed):
                        pending.add(asyncio.ensure_future(self._group(prompt, taken, None, bar)))
                        taken += 1
                    bar.total = (taken - start) * args.n_samples_per_prompt
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                finished = sorted((task.result() for task in done), key=_place)
                for at, group in enumerate(finished, 1):
                    others = len(kept) + len(pending) + len(finished) - at
                    if reason := self._reason_to_drop(group, is_needed=others < wanted):
                        dropped[reason] += 1
                    elif len(kept) < wanted:
                        kept.append(group)
                if dropped.total() >= HOPELESS * wanted:
                    raise AdapterError(
                        f"A rollout dropped {dict(dropped)} groups, and kept {len(kept)}. Choose "
                        "prompts on which rewards differ, or remove --dynamic-sampling-filter-path."
                    )
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
        figures = self._figures(args, kept, before)
        if dropped or args.dynamic_sampling_filter_path:
            figures["dropped_groups"] = dropped.total()
        return sorted(kept, key=_place), taken, figures

    async def evaluate(self, prompts: list[Prompt], name: str) -> tuple[list[Group], Figures]:
        before = self.rewards.timeouts
        with _progress(len(prompts) * self.args.n_samples_per_eval_prompt) as bar:
            each = (self._group(prompt, at, name, bar) for at, prompt in enumerate(prompts))
            groups = await asyncio.gather(*each)
        key = self.args.eval_reward_key or self.args.reward_key
        return groups, self._figures(Namespace(reward_key=key), groups, before)

    async def _group(self, prompt: Prompt, place: int, held_out: str | None, bar: tqdm) -> Group:
        """A prompt's requests go to one engine, which may then share its prefix."""
        args, is_trained = self.args, held_out is None
        count = args.n_samples_per_prompt if is_trained else args.n_samples_per_eval_prompt
        engine, params = self.engines[place % len(self.engines)], sampling_params(args, is_trained)
        shared = rollout.Context(
            args, self.tokenizer, self.rewards, engine, params, None, is_trained
        )
        # A seed makes SGLang draw its noise in float64, which an NPU lacks.
        is_seeded = (
            args.rollout_engine == "embedded" or "enable-deterministic-inference" in args.sglang
        )

        def one(index: int) -> Awaitable[Sample]:
            seeds = random.Random(f"{args.rollout_seed} {held_out} {index}") if is_seeded else None
            text, label, metadata = copy.deepcopy((prompt.text, prompt.label, prompt.metadata))
            sample = Sample(text, "", label, metadata, place, index)
            return self._sample(sample, replace(shared, seeds=seeds), bar)

        group = await asyncio.gather(*map(one, range(place * count, (place + 1) * count)))
        if args.group_rm:
            rollout.CONTEXT.set(replace(shared, is_trained=False))
            for sample, reward in zip(group, await self.rewards.score_group(group), strict=True):
                sample.reward = reward
        for sample in group:
            sample.group_index = place  # A function may have returned a sample of its own.
            with functions.blaming(args.custom_rm_path or args.rm_type):
                if not math.isfinite(value := sample.get_reward_value(args)):
                    raise AdapterError(f"A reward is {value}. It must be finite.")
        return group

    async def _sample(self, given: Sample, context: rollout.Context, bar: tqdm) -> Sample:
        rollout.CONTEXT.set(context)
        args, path = self.args, self.args.custom_generate_function_path
        asks = "evaluation" in inspect.signature(self.generate).parameters
        options = {"evaluation": not context.is_trained} if asks else {}
        with functions.blaming(path or "generate"):
            params = copy.deepcopy(context.sampling_params)
            sample = await self.generate(args, given, params, **options)
        if not isinstance(sample, Sample):
            raise AdapterError(f"{path} must return one Sample, not a {type(sample).__name__}.")
        tokens, experts = context.routed
        if experts is not None and tokens == sample.tokens[: len(tokens)]:
            sample.rollout_routed_experts = experts
        context.is_trained = False  # A reward may ask the engine too.
        if sample.reward is None and not args.group_rm:
            is_aborted = sample.status is Sample.Status.ABORTED
            sample.reward = 0.0 if is_aborted else await self.rewards.score(sample)
        bar.update()
        return sample

    def _reason_to_drop(self, group: Group, is_needed: bool) -> str | None:
        if any(sample.status is Sample.Status.ABORTED for sample in group):
            return "aborted"
        with functions.blaming(self.args.dynamic_sampling_filter_path):
            verdict = self.filter(self.args, group)
            if inspect.isawaitable(verdict):
                raise TypeError("a filter must not be async")
            if not hasattr(verdict, "keep"):
                verdict = DynamicFilterOutput(verdict)
            is_kept = verdict.keep or (is_needed and verdict.keep_when_insufficient)
        return None if is_kept else verdict.reason or "filtered"

    def _figures(self, args: Namespace, groups: list[Group], timeouts: int) -> Figures:
        samples = [sample for group in groups for sample in group]
        return {
            "reward": fmean(float(sample.get_reward_value(args)) for sample in samples),
            "response_length": fmean(sample.response_length for sample in samples),
            "truncated": fmean(sample.is_truncated for sample in samples),
            "reward_timeouts": self.rewards.timeouts - timeouts,
        }


def sampling_params(args: Namespace, is_trained: bool) -> dict[str, Any]:
    def setting(name: str) -> Any:
        own = None if is_trained else getattr(args, f"eval_{name}")
        return getattr(args, f"rollout_{name}") if own is None else own

    return {name: setting(name) for name in ("temperature", "top_p", "top_k")} | {
        "max_new_tokens": setting("max_response_len"),
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }


def _place(group: Group) -> int:
    return group[0].group_index or 0


def _progress(total: int) -> tqdm:
    """A log file gets a line now and then, where a terminal redraws one."""
    seconds = 0.5 if sys.stderr.isatty() else 30
    options = {"delay": seconds, "mininterval": seconds, "maxinterval": seconds, "miniters": 1}
    return tqdm(desc="generating", total=total, unit="sample", leave=False, **options)

"""The driver: generate, score, train, sync, and now and then evaluate and save."""

import json
import logging
import random
import sys
import time
from argparse import Namespace
from contextlib import closing
from statistics import fmean
from typing import Any

from megatron.training.checkpointing import checkpoint_exists

from mindspeed_adapter import platforms
from mindspeed_adapter.checkpoints.folder import is_same
from mindspeed_adapter.data.tokenizer import load_tokenizer, unwrapped
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.hf.files import plain_config
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.tokenizer import record
from mindspeed_adapter.messages import logger
from mindspeed_adapter.models.config import OPTIONS, differences, spell
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.rl import engines, options
from mindspeed_adapter.rl.engine.sglang import PREFIX, split_options
from mindspeed_adapter.rl.job import Job, running
from mindspeed_adapter.rl.objective import Sample, advantages
from mindspeed_adapter.rl.prompts import Prompt, read_prompts, take
from mindspeed_adapter.rl.rewards import Response, Rewards
from mindspeed_adapter.training.gpt import configure

# The trainer's log-probabilities are the engine's, whatever these are.
MAY_DIFFER = ("mtp_num_layers", "spec")


def main() -> None:
    logging.getLogger("httpx").setLevel(logging.WARNING)  # Or it prints a line for each request.
    words, sglang = split_options(sys.argv[1:])
    args = options.parse(words)
    args.sglang = sglang
    _check_engine(args)
    configure(args)  # For its checks, before any worker starts.
    record(args, built := load_tokenizer(args, plain_config))
    tokenizer, cap = unwrapped(built), args.rollout_max_response_len
    prompts = read_prompts(args, args.prompt_data, tokenizer, cap)
    named = args.eval_prompt_data or []
    held_out = {
        name: read_prompts(args, path, tokenizer, args.eval_max_response_len or cap)
        for name, path in zip(named[::2], named[1::2], strict=True)
    }
    with closing(Rewards(args)) as rewards, running(args, options.for_workers(args, words)) as job:
        Loop(args, job, rewards).run(prompts, held_out)


def _check_engine(args: Namespace) -> None:
    is_cpu = platforms.current().name == "cpu"
    args.rollout_engine = args.rollout_engine or ("embedded" if is_cpu else "sglang")
    source = Source(args.hf_model)
    source.download()
    files, problems = source.weight_files(), []
    if source.block or not (source.has_weights() and files[0].suffix == ".safetensors"):
        problems.append(f"--hf-checkpoint {args.hf_model} must have unquantized safetensors files.")
    ours = describe(vars(args))
    problems += [
        f"Engines run --hf-checkpoint as it is, with {spell(dest, source.options[dest])}. Remove "
        "the flag that changes that."
        for dest in differences(ours, source.options)
        if dest not in MAY_DIFFER and OPTIONS[dest].kind != "run"
    ]
    if args.ref_load and not checkpoint_exists(args.ref_load):
        problems.append(f"--ref-load {args.ref_load} holds no checkpoint. Make one with import-hf.")
    if args.rollout_engine == "sglang" and not args.rollout_max_response_len:
        problems.append("SGLang may hold less than the context. Pass --rollout-max-response-len.")
    if args.tokenizer_type != "HuggingFaceTokenizer" or args.tokenizer_model != args.hf_model:
        problems.append("Engines use --hf-checkpoint's tokenizer. Remove the --tokenizer-* flags.")
    raise_problems(problems)
    size, stops = source.options["vocab_size"], args.rollout_stop_token_ids or []
    args.rollout_stop_token_ids = [token for token in stops if 0 <= token < size]
    if len(args.rollout_stop_token_ids) < len(stops):
        logger.warning(f"some --rollout-stop-token-ids are past the model's {size} ids.")
    if args.rollout_engine == "embedded" and (args.sglang or args.rollout_num_gpus_per_engine > 1):
        unused = ", ".join(PREFIX + name for name in args.sglang) or "the rest"
        logger.warning(f"the embedded engine uses one device, and not {unused}.")


class Loop:
    """The weights after n rollouts are version n."""

    def __init__(self, args: Namespace, job: Job, rewards: Rewards) -> None:
        self.args, self.job, self.rewards = args, job, rewards

    def run(self, prompts: list[Prompt], held_out: dict[str, list[Prompt]]) -> None:
        args, job = self.args, self.job
        if job.rollouts >= args.num_rollout:
            if args.save and not is_same(args.load, args.save):
                raise AdapterError(
                    f"--load has done {job.rollouts} rollouts already, so nothing would be trained "
                    f"for --save {args.save}. Raise --num-rollout, or pass --finetune."
                )
            logger.warning(f"--load has done {job.rollouts} rollouts already.")
            return
        _log("start", job.rollouts, job.sync(job.rollouts))
        self.evaluate(job.rollouts, held_out)
        seed, taken = args.rollout_seed if args.rollout_shuffle else None, job.prompts
        for done in range(job.rollouts + 1, args.num_rollout + 1):
            batch = take(prompts, taken, args.rollout_batch_size, seed)
            taken += len(batch)
            times = [time.monotonic()]
            samples, figures = self.sample(
                batch, args.n_samples_per_prompt, args.rollout_top_p, done
            )
            times.append(time.monotonic())
            steps = job.on_ranks("train", samples)[0]
            figures |= {name: fmean(step[name] for step in steps) for name in steps[0]}
            is_last = done == args.num_rollout
            if args.save and (is_last or done % args.save_interval == 0):
                job.on_ranks("save", done, taken, is_last)
            times.append(time.monotonic())
            figures |= job.sync(done)
            times.append(time.monotonic())
            for at, name in enumerate(("generate_s", "train_s", "sync_s")):
                figures[name] = times[at + 1] - times[at]
            _log("rollout", done, figures)
            if done % args.eval_interval == 0 or is_last:
                self.evaluate(done, held_out)

    def evaluate(self, done: int, held_out: dict[str, list[Prompt]]) -> None:
        count, top_p = self.args.n_samples_per_eval_prompt, self.args.eval_top_p
        for name, prompts in held_out.items():
            _, figures = self.sample(prompts, count, top_p or self.args.rollout_top_p, name)
            _log(f"eval {name}", done, figures)

    def sample(
        self, prompts: list[Prompt], count: int, top_p: float, occasion: int | str
    ) -> tuple[list[Sample], dict[str, float]]:
        args = self.args
        seeds = random.Random(f"{args.rollout_seed} {occasion}")

        def request(prompt: Prompt) -> dict[str, Any]:
            return {
                "prompt": prompt.tokens,
                "max_new_tokens": prompt.room,
                "temperature": args.rollout_temperature,
                "top_p": top_p,
                "stop_token_ids": args.rollout_stop_token_ids,
                "sampling_seed": seeds.getrandbits(31),
            }

        groups = [[request(prompt) for _ in range(count)] for prompt in prompts]
        replies = engines.generate(self.job.engines, groups)
        pairs = [(prompts[index // count], reply) for index, reply in enumerate(replies)]
        before = self.rewards.timeouts
        scores = self.rewards.score(
            [Response(p.text, r.text, p.label, r.is_truncated) for p, r in pairs]
        )
        samples = [
            Sample(prompt.tokens + reply.tokens, len(prompt.tokens), reply.log_probabilities, edge)
            for (prompt, reply), edge in zip(pairs, advantages(scores, count), strict=True)
        ]
        return samples, {
            "reward": fmean(scores),
            "response_length": fmean(len(reply.tokens) for reply in replies),
            "truncated": fmean(reply.is_truncated for reply in replies),
            "reward_timeouts": self.rewards.timeouts - before,
        }


def _log(kind: str, done: int, figures: dict[str, float]) -> None:
    rounded = {name: x if isinstance(x, int) else float(f"{x:.6g}") for name, x in figures.items()}
    print(f"{kind} {done}: {json.dumps(rounded)}", flush=True)

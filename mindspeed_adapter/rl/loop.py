"""The driver: generate, score, train, sync, and now and then evaluate and save."""

import io
import logging
import sys
import time
from argparse import Namespace
from contextlib import ExitStack, closing, redirect_stdout
from statistics import fmean

from megatron.training.checkpointing import checkpoint_exists

from mindspeed_adapter import platforms
from mindspeed_adapter.checkpoints.folder import is_same
from mindspeed_adapter.data.tokenizer import load_tokenizer, unwrapped
from mindspeed_adapter.errors import AdapterError, raise_problems
from mindspeed_adapter.hf.files import plain_config
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.hf.tokenizer import record
from mindspeed_adapter.messages import logger, printer
from mindspeed_adapter.models.config import OPTIONS, differences, spell
from mindspeed_adapter.models.describe import describe
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.rl import exports, options
from mindspeed_adapter.rl.collecting import Collector, sampling_params
from mindspeed_adapter.rl.engine.client import room
from mindspeed_adapter.rl.engine.sglang import PREFIX, split_options, tensor_parallel_size
from mindspeed_adapter.rl.job import Job, running
from mindspeed_adapter.rl.objective import trajectories
from mindspeed_adapter.rl.prompts import Prompt, read_prompts
from mindspeed_adapter.rl.report import Report
from mindspeed_adapter.training.gpt import configure

# The trainer's log-probabilities are the engine's, whatever these are.
MAY_DIFFER = ("mtp_num_layers", "spec")


def main() -> None:
    for client in ("httpx", "httpx2"):  # Or the Hub's prints a line for each request.
        logging.getLogger(client).setLevel(logging.WARNING)
    words, sglang = split_options(sys.argv[1:])
    # The first trainer's log has all that Megatron prints here.
    output = sys.stdout if {"-h", "--help"} & set(words) else io.StringIO()
    with redirect_stdout(output), swapped(printer, stream="stderr"):
        args = options.parse(words)
        args.sglang = sglang
        _check_engine(args)
        configure(args)  # For its checks, before any worker starts.
        record(args, built := load_tokenizer(args, plain_config))
    tokenizer, named = unwrapped(built), args.eval_prompt_data or []
    prompts = read_prompts(args, args.prompt_data, tokenizer, is_trained=True)
    held_out = {
        name: read_prompts(args, path, tokenizer, is_trained=False)
        for name, path in zip(named[::2], named[1::2], strict=True)
    }
    _count_rollouts(args, len(prompts))
    if args.save_hf:
        exports.check(args)
    with ExitStack() as stack:
        collector = Collector(args, tokenizer)
        stack.enter_context(closing(collector.rewards))
        report = Report(args, stack)
        job = stack.enter_context(running(args, options.for_workers(args, words)))
        collector.engines = job.engines
        Loop(args, job, collector, report).run(prompts, held_out)


def _count_rollouts(args: Namespace, prompts: int) -> None:
    if args.num_rollout and args.num_epoch:
        logger.warning("--num-epoch has no effect beside --num-rollout.")
    args.num_rollout = args.num_rollout or args.num_epoch * (prompts // args.rollout_batch_size)
    if not args.num_rollout:
        raise AdapterError(
            f"An epoch of {prompts} prompts has no whole rollout. Lower --rollout-batch-size."
        )


def _check_engine(args: Namespace) -> None:
    is_embedded = platforms.current().name == "cpu" and not args.sglang_python
    args.rollout_engine = args.rollout_engine or ("embedded" if is_embedded else "sglang")
    if args.rollout_engine == "sglang":
        tensor_parallel_size(args)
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
    if args.tokenizer_type != "HuggingFaceTokenizer" or args.tokenizer_model != args.hf_model:
        problems.append("Engines use --hf-checkpoint's tokenizer. Remove the --tokenizer-* flags.")
    raise_problems(problems)
    size, stops = source.options["vocab_size"], args.rollout_stop_token_ids or []
    args.engine_vocab_size = size
    args.rollout_stop_token_ids = [token for token in stops if 0 <= token < size]
    if len(args.rollout_stop_token_ids) < len(stops):
        logger.warning(f"some --rollout-stop-token-ids are past the model's {size} ids.")
    names = [*args.sglang, *["python"] * bool(args.sglang_python)]
    if args.rollout_engine == "embedded" and (names or args.rollout_num_gpus_per_engine > 1):
        unused = ", ".join(PREFIX + name for name in names) or "the rest"
        logger.warning(f"the embedded engine uses one device, and not {unused}.")


class Loop:
    """The weights after n rollouts are version n."""

    def __init__(self, args: Namespace, job: Job, collector: Collector, report: Report) -> None:
        self.args, self.job, self.collector, self.report = args, job, collector, report

    def run(self, prompts: list[Prompt], held_out: dict[str, list[Prompt]]) -> None:
        args, job = self.args, self.job
        if job.rollouts >= args.num_rollout:
            if args.save and not is_same(args.load, args.save):
                raise AdapterError(
                    f"--load has done {job.rollouts} rollouts already, so nothing would be trained "
                    f"for --save {args.save}. Raise --num-rollout, or pass --finetune."
                )
            logger.warning(f"--load has done {job.rollouts} rollouts already.")
            if args.save_hf:  # The launch before may have ended between its save and its export.
                job.sync(job.rollouts)
                job.export(exports.folder_of(args, job.rollouts))
            return
        self.report.figures("start", job.rollouts, job.sync(job.rollouts))
        self.check_room(prompts, is_trained=True)
        for each in held_out.values():
            self.check_room(each, is_trained=False)
        if not args.skip_eval_before_train:
            self.evaluate(job.rollouts, held_out)
        taken = job.prompts
        for done in range(job.rollouts + 1, args.num_rollout + 1):
            taken = self.rollout(done, prompts, taken)
            is_last = done == args.num_rollout
            is_saved = is_last or done % args.save_interval == 0
            if is_saved and args.save:
                job.on_ranks("save", done, taken, is_last)
            start, figures = time.monotonic(), job.sync(done)
            self.report.figures("sync", done, figures | {"sync_s": time.monotonic() - start})
            if is_saved and args.save_hf:
                job.export(exports.folder_of(args, done))
            if done % args.eval_interval == 0 or is_last:
                self.evaluate(done, held_out)

    def rollout(self, done: int, prompts: list[Prompt], taken: int) -> int:
        """Generate and train. Returns the prompts that have then been taken."""
        start = time.monotonic()
        groups, taken, figures = self.job.wait(self.collector.collect(prompts, taken))
        self.report.sample(done, groups[0][0])
        self.report.keep(done, groups)
        samples, middle = trajectories(self.args, groups), time.monotonic()
        if not any(sample.advantage for sample in samples):
            remedy = "Choose prompts or a reward on which they differ"
            if self.args.n_samples_per_prompt == 1:
                remedy = "Raise --n-samples-per-prompt"
            logger.warning(
                f"no response of rollout {done} has an advantage, so the reward teaches nothing: "
                f"each prompt's responses scored alike. {remedy}."
            )
        steps = self.job.train(samples)
        figures |= {name: fmean(step[name] for step in steps) for name in steps[0]}
        if any(sample.engine is None for sample in samples):
            del figures["engine_gap"]
        times = {"generate_s": middle - start, "train_s": time.monotonic() - middle}
        self.report.figures("rollout", done, figures | times)
        return taken

    def evaluate(self, done: int, held_out: dict[str, list[Prompt]]) -> None:
        every = []
        for name, prompts in held_out.items():
            groups, figures = self.job.wait(self.collector.evaluate(prompts, name))
            self.report.figures(f"eval {name}", done, figures)
            every += groups
        if every:
            self.report.keep(done, every, is_held_out=True)

    def check_room(self, prompts: list[Prompt], is_trained: bool) -> None:
        """Only a running engine knows the size of its key-value pool."""
        size = min(engine.context_length for engine in self.job.engines)
        cap = sampling_params(self.args, is_trained)["max_new_tokens"] or 1
        if room(size, longest := max(prompt.length for prompt in prompts)) < cap:
            raise AdapterError(
                f"An engine holds {size} tokens, too few for a prompt of {longest} and a response "
                f"of {cap}. Raise {PREFIX}mem-fraction-static or {PREFIX}max-total-tokens, or "
                "lower --rollout-max-response-len and --eval-max-response-len."
            )

"""The flags of `train_rl`, and what they mean for Megatron's own."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter import refused
from mindspeed_adapter.features import Feature
from mindspeed_adapter.messages import flag_of
from mindspeed_adapter.rl import flags

feature = Feature("rl")

# The least value of each number.
LEAST: dict[str, float] = {}
BUFFER = 512 << 20


def _number(name: str, note: str, default: Any = None, least: float = 1, kind: type = int) -> None:
    LEAST[name] = least
    feature.flag(name, note, type=kind, default=default)


def _real(name: str, note: str, default: float | None = None, least: float = 0) -> None:
    _number(name, note, default, least, float)


def _text(name: str, note: str) -> None:
    feature.flag(name, note, type=str)


def _offload(role: str, what: str) -> None:
    name = f"offload-{role}"
    unset: dict[str, Any] = {"dest": f"offload_{role}", "default": None}
    feature.toggle(f"--{name}", f"{what} for the other's turn. `--colocate` implies it.", **unset)
    feature.flag(f"--no-{name}", f"Turns `--{name}` off.", action="store_false", **unset)


def _choice(name: str, note: str, *choices: str) -> None:
    feature.flag(name, note, choices=choices, default=choices[0])


_number("--actor-num-nodes", "Nodes that train.", 1)
_number("--actor-num-gpus-per-node", "Training ranks on each.", 8)
_number("--rollout-num-gpus", "Devices that generate. With `--colocate`, by default the trainers'.")
feature.toggle(
    "--colocate", "Engines share the trainers' devices, and each frees its memory in turn."
)
feature.toggle("--offload", "Both of the next two.")
_offload("train", "Trainers wait on the host")
_offload("rollout", "Engines free their memory")
_number("--rollout-num-gpus-per-engine", "An engine's devices: its TP size times its PP size.", 1)
_number("--num-gpus-per-node", "A larger engine spans several nodes.", 8)
_text("--actor-node-label", "`KEY=VALUE`. Only Ray nodes with this label train.")
_text("--rollout-node-label", "The same, for the nodes that generate.")
feature.flag(
    "--rollout-engine",
    "By default `sglang`, but `embedded` on the CPU without `--sglang-python`.",
    choices=("sglang", "embedded"),
)
_text("--sglang-python", "The Python that has SGLang. By default, the trainers'.")
_number("--sglang-server-concurrency", "The most requests at one engine.", 512)
feature.toggle("--use-fault-tolerance", "Engines are always restarted.", status="no-effect")
feature.flag("--model-name", "The model's config.json says.", status="no-effect", type=str)
_real("--rollout-timeout", "Seconds that an engine may take to start, load or next reply.", 3600, 1)
_text("--hf-checkpoint", "The tokenizer, and the engines' first weights.")
_text(
    "--ref-load",
    "A Megatron checkpoint: the reference model, and the first weights if `--load` holds none. "
    "By default, `--hf-checkpoint`.",
)
feature.toggle("--fp32", "Train in fp32. Otherwise RL is in bf16, or `--fp16`.")

_text("--prompt-data", "The prompts, in any format that `preprocess` reads.")
feature.flag("--input-key", "The column of text or messages.", default="input")
_text("--label-key", "The column of answers.")
feature.toggle("--apply-chat-template", "Render each prompt as a conversation that awaits a reply.")
feature.flag("--apply-chat-template-kwargs", "A JSON object of its variables.", type=json.loads)
_text("--tool-key", "The column of tools for it. By default, `tools`.")
feature.flag("--metadata-key", "The column that becomes `sample.metadata`.", default="metadata")
_number("--rollout-max-prompt-len", "Longer prompts are left out.")
feature.toggle("--rollout-shuffle", "Shuffle the prompts in each epoch.")
_number("--rollout-seed", "Seeds that shuffle, and sampling where it is deterministic.", 42, 0)
_text("--rm-type", f"The reward: {', '.join(flags.REWARDS)}.")
_text("--rm-url", "The server of `remote_rm`.")
_text("--custom-rm-path", "`module.function`, which scores in its place.")
feature.toggle("--group-rm", "That function scores a prompt's samples together.")
_text("--reward-key", "The entry to train on, where a reward is a dict.")
_real(
    "--rm-timeout", "Seconds after which a response scores 0. For a plain function, 10.", None, 0.1
)
_text("--custom-generate-function-path", "`module.function`, which makes a response.")
_text("--dynamic-sampling-filter-path", "`module.function`, which may drop a group.")
_number(
    "--over-sampling-batch-size", "Prompts started at once. The first to finish are trained on."
)
_number("--num-rollout", "Rounds of generation and training.")
_number("--num-epoch", "Passes over the prompts, if there is no `--num-rollout`.")
_number("--rollout-batch-size", "Prompts in a round.")
_number("--n-samples-per-prompt", "Responses to each.", 1)
_number("--num-steps-per-rollout", "Optimizer steps in a round. It sets `--global-batch-size`.")
_number("--rollout-max-response-len", "The most new tokens. By default, what the context leaves.")
_real("--rollout-temperature", "It divides the trainer's logits too.", 1.0, 1e-3)
_real("--rollout-top-p", "Sample from this much of the probability.", 1.0, 1e-6)
_number("--rollout-top-k", "Sample from this many tokens. -1 is all.", -1, -1)
feature.toggle("--rollout-skip-special-tokens", "Leave them out of a response's text.")
feature.flag("--rollout-stop", "Texts that end a response, and stay in it.", nargs="+")
feature.flag(
    "--rollout-stop-token-ids", "They end a response, and stay in it.", nargs="+", type=int
)
feature.flag("--eval-prompt-data", "Pairs of a name and a file.", nargs="+")
_number("--n-samples-per-eval-prompt", "Responses to each of their prompts.", 1)
_number("--eval-max-response-len", "By default, the rollout's.")
_real("--eval-top-p", "By default, the rollout's.", None, 1e-6)
_number("--eval-top-k", "By default, the rollout's.", None, -1)
_real("--eval-temperature", "By default, the rollout's.")
_number("--eval-max-prompt-len", "Longer prompts are left out.")
_text("--eval-reward-key", "By default, `--reward-key`.")
feature.toggle("--skip-eval-before-train", "Do not evaluate the first weights.")

_text("--save-hf", "Also save as Hugging Face folders. It may hold `{rollout_id}`.")
_text("--save-debug-rollout-data", "Keep the samples in this file, likewise.")
feature.toggle(
    "--use-tensorboard", "Log to `tensorboard_log/PROJECT/EXPERIMENT`, or `TENSORBOARD_DIR`."
)
_text("--tb-project-name", "That project.")
_text("--tb-experiment-name", "That experiment. By default, the time.")
feature.toggle("--use-wandb", "Log to `--wandb-project` at Weights & Biases.")
_text("--wandb-group", "The run's group and name, with a random suffix.")
feature.toggle("--disable-wandb-random-suffix", "Without that suffix.")
_text("--wandb-team", "Its entity.")
_text("--wandb-host", "Its server.")
_text("--wandb-key", "Its key. `WANDB_API_KEY` shows in no list of processes.")
feature.flag("--wandb-mode", "Whether it uploads.", choices=("online", "offline", "disabled"))
_text("--wandb-dir", "Where it keeps its files.")

_choice("--advantage-estimator", "A ratio for each token, or for each response.", "grpo", "gspo")
_real("--eps-clip", "How far below 1 the ratio is clipped.", 0.2)
_real("--eps-clip-high", "How far above. By default, the same.")
feature.toggle("--use-tis", "Weigh each token by the trainer's probability over the engine's.")
_real("--tis-clip", "That weight's ceiling.", 2.0)
_real("--tis-clip-low", "Its floor.", 0.0)
feature.toggle("--use-kl-loss", "Keep a reference model, and log the KL divergence from it.")
_choice("--kl-loss-type", "Its estimator.", "k1", "k2", "k3", "low_var_kl")
_real("--kl-loss-coef", "Its weight in the loss.", 0.0)
_real("--kl-coef", "Only 0: GRPO and GSPO put no KL penalty in the reward.", 0.0)
_real("--entropy-coef", "The weight of the entropy bonus.", 0.0)
feature.toggle("--use-dynamic-batch-size", "Pack samples up to `--max-tokens-per-gpu`.")
_number("--max-tokens-per-gpu", "A packed sequence holds this many tokens times the CP size.")
_number("--data-pad-size-multiplier", "A rank's share of one is padded to a multiple of this.", 128)
feature.flag("--log-probs-chunk-size", "`--loss-chunk-size`.", status="alias", type=int, default=-1)
feature.toggle("--use-rollout-routing-replay", "Tokens go to the experts that the engine chose.")
feature.toggle("--balance-data", "Give data-parallel ranks similar token counts.")

_choice("--update-weight-mode", "Send all weights, or those that changed.", "full", "delta")
_choice("--update-weight-transport", "By broadcast, or through a folder.", "nccl", "disk")
_choice("--update-weight-encoding", "How changes are written.", "indices", "deltas", "deltas_zstd")
_text("--update-weight-delta-dir", "That folder, which all hosts share.")
feature.toggle("--update-weight-delta-keep-files", "Leave each update there.")
_text(
    "--update-weight-local-dir",
    "Where each engine host keeps its copy of the checkpoint. By default, the temporary folder.",
)
_number("--update-weight-buffer-size", "The most bytes in one part of an update.", BUFFER, 1024)
_number(
    "--sglang-update-weight-delta-chunk-bytes",
    "The most bytes of the checkpoint that a receiver's thread copies at once.",
    BUFFER,
    1024,
)
_number("--sglang-update-weight-delta-read-workers", "A receiver's threads.", 4)
for _theirs, _ours in (("disk-dir", "delta_dir"), ("local-checkpoint-dir", "local_dir")):
    _dest = f"update_weight_{_ours}"
    feature.flag(f"--update-weight-{_theirs}", f"`{flag_of(_dest)}`.", status="alias", dest=_dest)


@feature.translate
def imply_megatron_flags(args: Namespace) -> None:
    if args.rollout_batch_size is not None:
        flags.imply_megatron_flags(args)


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if args.rollout_batch_size is None:
        if given := dict.fromkeys(flag_of(f.dest) for f in feature.flags if f.is_set(args)):
            yield (
                f"{', '.join(given)}: only `-m mindspeed_adapter.train_rl` reads these, and it "
                "needs --rollout-batch-size."
            )
        return
    values = {flag.name: getattr(args, flag.dest) for flag in feature.flags}
    low = [n for n, least in LEAST.items() if values[n] is not None and not values[n] >= least]
    yield from (f"{name} is {values[name]}. It must be at least {LEAST[name]}." for name in low)
    for name in ("--hf-checkpoint", "--prompt-data", "--rollout-num-gpus"):
        if values[name] is None:
            yield f"RL needs {name}."
    yield from refused.problems(refused.IN_RL, args, "in RL")
    yield from flags.needs(args)
    if not low:
        yield from flags.check_sizes(args)
    yield from (message for is_wrong, message in flags.conflicts(args) if is_wrong)

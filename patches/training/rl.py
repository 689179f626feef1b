"""The flags of `train_rl`, and what they mean for Megatron's own."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from mindspeed_adapter import refused
from mindspeed_adapter.features import Feature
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


def _choice(name: str, note: str, *choices: str) -> None:
    feature.flag(name, note, choices=choices, default=choices[0])


_number("--actor-num-nodes", "Nodes that train.", 1)
_number("--actor-num-gpus-per-node", "Training ranks on each.", 8)
_number("--rollout-num-gpus", "Further devices, which generate.")
_number("--rollout-num-gpus-per-engine", "An engine's tensor-parallel size.", 1)
_number("--num-gpus-per-node", "A larger engine spans several nodes.", 8)
feature.flag("--actor-node-label", "`KEY=VALUE`. Only Ray nodes with this label train.", type=str)
feature.flag("--rollout-node-label", "The same, for the nodes that generate.", type=str)
feature.flag(
    "--rollout-engine",
    "By default `embedded` on the CPU, and `sglang` elsewhere.",
    choices=("sglang", "embedded"),
)
_real("--rollout-timeout", "Seconds that an engine may take to start, load or next reply.", 3600, 1)
feature.flag("--hf-checkpoint", "The tokenizer, and the engines' first weights.", type=str)
feature.flag(
    "--ref-load",
    "A Megatron checkpoint: the reference model, and the first weights if `--load` holds none. "
    "By default, `--hf-checkpoint`.",
    type=str,
)
feature.toggle("--fp32", "Train in fp32. Otherwise RL is in bf16, or `--fp16`.")

feature.flag("--prompt-data", "The prompts, in any format that `preprocess` reads.", type=str)
feature.flag("--input-key", "The column of text or messages.", default="input")
feature.flag("--label-key", "The column of answers.", type=str)
feature.toggle("--apply-chat-template", "Render each prompt as a conversation that awaits a reply.")
feature.toggle("--rollout-shuffle", "Shuffle the prompts in each epoch.")
_number("--rollout-seed", "Seeds that shuffle, and sampling without speculative decoding.", 42, 0)
feature.flag("--rm-type", "The reward.", choices=("deepscaler", "math"))
feature.flag("--custom-rm-path", "`module.function`, which scores in its place.", type=str)
_real("--rm-timeout", "Seconds after which a response scores 0.", 10, 0.1)
_number("--num-rollout", "Rounds of generation and training.")
_number("--rollout-batch-size", "Prompts in a round.")
_number("--n-samples-per-prompt", "Responses to each.", 1)
_number("--num-steps-per-rollout", "Optimizer steps in a round. It sets `--global-batch-size`.")
_number("--rollout-max-response-len", "The most new tokens. By default, what the context leaves.")
_real("--rollout-temperature", "It divides the trainer's logits too.", 1.0, 1e-3)
_real("--rollout-top-p", "Sample from this much of the probability.", 1.0, 1e-6)
feature.flag(
    "--rollout-stop-token-ids", "They end a response, and stay in it.", nargs="+", type=int
)
feature.flag("--eval-prompt-data", "Pairs of a name and a file.", nargs="+")
_number("--n-samples-per-eval-prompt", "Responses to each of their prompts.", 1)
_number("--eval-max-response-len", "By default, the rollout's.")
_real("--eval-top-p", "By default, the rollout's.", None, 1e-6)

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
feature.toggle("--balance-data", "Give data-parallel ranks similar token counts.")

_choice("--update-weight-mode", "Send all weights, or those that changed.", "full", "delta")
_choice("--update-weight-transport", "By broadcast, or through a folder.", "nccl", "disk")
_choice("--update-weight-encoding", "How changes are written.", "indices", "deltas", "deltas_zstd")
feature.flag("--update-weight-delta-dir", "That folder, which all hosts share.", type=str)
feature.toggle("--update-weight-delta-keep-files", "Leave each update there.")
feature.flag(
    "--update-weight-local-dir",
    "Where each engine host keeps its copy of the checkpoint. By default, the temporary folder.",
    type=str,
)
_number("--update-weight-buffer-size", "The most bytes in one part of an update.", BUFFER, 1024)
_number(
    "--sglang-update-weight-delta-chunk-bytes",
    "The most bytes of the checkpoint that a receiver's thread copies at once.",
    BUFFER,
    1024,
)
_number("--sglang-update-weight-delta-read-workers", "A receiver's threads.", 4)


@feature.translate
def imply_megatron_flags(args: Namespace) -> None:
    if args.rollout_batch_size is not None:
        flags.imply_megatron_flags(args)


@feature.check
def check_flags(args: Namespace) -> Iterator[str]:
    if args.rollout_batch_size is None:
        if given := [f.name for f in feature.flags if f.is_set(args)]:
            yield (
                f"{', '.join(given)}: only `-m mindspeed_adapter.train_rl` reads these, and it "
                "needs --rollout-batch-size."
            )
        return
    values = {flag.name: getattr(args, flag.dest) for flag in feature.flags}
    low = [n for n, least in LEAST.items() if values[n] is not None and not values[n] >= least]
    yield from (f"{name} is {values[name]}. It must be at least {LEAST[name]}." for name in low)
    for name in ("--hf-checkpoint", "--prompt-data", "--num-rollout", "--rollout-num-gpus"):
        if values[name] is None:
            yield f"RL needs {name}."
    yield from refused.problems(refused.IN_RL, args, "in RL")
    if not low:
        yield from flags.check_sizes(args)
    yield from (message for is_wrong, message in flags.conflicts(args) if is_wrong)

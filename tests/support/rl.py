"""Launching RL on the tiny GLM of examples/, and reading its log."""

import json
import re

from tests.support.recipes import run_recipe
from tests.support.training import words


def rl_flags(model, ranks, *flags):
    """The least that a launch needs. The prompts are read only by the driver."""
    return words(
        ["--hf-checkpoint", model, "--actor-num-gpus-per-node", ranks],
        ["--prompt-data", model.parent / "task.jsonl"],
        "--input-key prompt --label-key label --apply-chat-template --rm-type math",
        "--rollout-num-gpus 1 --num-rollout 2 --rollout-batch-size 4 --n-samples-per-prompt 2",
        "--rollout-max-response-len 6 --lr 1e-3 --lr-decay-style constant --no-one-logger",
        *flags,
    )


def learn(rollouts):
    """The recipe from random weights, on one training rank and at a learning rate to suit."""
    return run_recipe(
        "glm-rl.sh",
        {"RAY_ADDRESS": "local"},
        "--actor-num-gpus-per-node 1 --tensor-model-parallel-size 1",
        "--pipeline-model-parallel-size 1 --expert-model-parallel-size 1",
        f"--num-rollout {rollouts} --rollout-batch-size 32 --lr 1e-3 --max-tokens-per-gpu 1024",
    )


def logged(log, kind="rollout"):
    """The figures of each line of that kind, by the rollouts done."""
    return {int(n): json.loads(text) for n, text in re.findall(rf"^{kind} (\d+): (.*)$", log, re.M)}

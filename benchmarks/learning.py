"""The GLM recipe's reward on a task that a tiny model can learn, by rollout."""

from typing import Any

from tests.support.rl import learn, logged


def measure() -> list[dict[str, Any]]:
    rollouts = logged(learn(100))
    return [{"rollout": done, "reward": figures["reward"]} for done, figures in rollouts.items()]

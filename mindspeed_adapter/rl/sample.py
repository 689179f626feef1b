"""A prompt and its response, as reward, filter and generate functions see them."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from mindspeed_adapter.errors import AdapterError

FINISHES = {"stop": "completed", "length": "truncated", "abort": "aborted"}


@dataclass
class Sample:
    """The names are slime's. The response is the last `response_length` of `tokens`."""

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    prompt: Any = ""
    response: str = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    group_index: int | None = None
    index: int | None = None
    tokens: list[int] = field(default_factory=list)
    response_length: int = 0
    loss_mask: list[int] | None = None  # None trains on the whole response.
    rollout_log_probs: list[float] | None = None
    rollout_routed_experts: Any = None  # [tokens - 1, layers, top k]
    reward: Any = None
    remove_sample: bool = False  # It counts in its group's advantages, and is not trained on.
    status: Status = Status.PENDING
    # Nothing here reads these, and slime's functions do.
    session_id: str | None = None
    rollout_id: int | None = None
    multimodal_inputs: None = None
    train_metadata: dict[str, Any] | None = None
    non_generation_time: float = 0.0

    @property
    def is_truncated(self) -> bool:
        return self.status is self.Status.TRUNCATED

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else sum(self.loss_mask)

    def get_reward_value(self, args: Any) -> Any:
        if not isinstance(self.reward, dict):
            return self.reward
        if args.reward_key not in self.reward:
            raise AdapterError(f"A reward has {list(self.reward)}. Name one with --reward-key.")
        return self.reward[args.reward_key]

    def append_response_tokens(
        self,
        args: Any = None,
        *,
        tokens: list[int] | None = None,
        log_probs: list[float] | None = None,
        trainable: bool = True,
        meta_info: dict[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Add a model's turn, or with `trainable=False` a tool's."""
        added = [] if tokens is None else list(map(int, tokens))
        scores = log_probs if trainable else [0.0] * len(added)
        # In place, since a function may hold on to these lists.
        if self.loss_mask is None:
            self.loss_mask = [1] * self.response_length
        if self.rollout_log_probs is None and not any(self.loss_mask):
            self.rollout_log_probs = [0.0] * self.response_length
        if scores is None:  # No score is made up for a token that is trained on.
            self.rollout_log_probs = None if added else self.rollout_log_probs
        elif self.rollout_log_probs is not None:
            self.rollout_log_probs += map(float, scores)
        self.loss_mask += [int(trainable)] * len(added)
        self.tokens += added
        self.response += text or ""
        self.response_length += len(added)
        if update_terminal_info and meta_info and "finish_reason" in meta_info:
            self.status = self.Status(FINISHES[meta_info["finish_reason"]["type"]])

    def to_dict(self) -> dict[str, Any]:
        """Of types that `torch.load` reads without running code."""
        import torch  # A reward's process has no other need of it.

        experts = self.rollout_routed_experts
        routed = {} if experts is None else {"rollout_routed_experts": torch.tensor(experts)}
        return vars(self) | {"status": self.status.value} | routed


@dataclass
class DynamicFilterOutput:
    """A filter's verdict on a group. A plain bool serves too."""

    keep: bool
    reason: str | None = None
    keep_when_insufficient: bool = False  # Rather than generate for further prompts.


def check_reward_nonzero_std(args: Any, samples: list[Sample]) -> DynamicFilterOutput:
    """Keeps a group in which some response has an advantage."""
    rewards = [sample.get_reward_value(args) for sample in samples]
    return DynamicFilterOutput(max(rewards) - min(rewards) > 1e-6, "zero_std")


def check_reward_nonzero_std_with_fallback(args: Any, samples: list[Sample]) -> DynamicFilterOutput:
    return DynamicFilterOutput(check_reward_nonzero_std(args, samples).keep, "zero_std", True)

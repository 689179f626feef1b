"""One Megatron rank: it turns scored samples into optimizer steps."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import mpu
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.utils import get_model_config
from megatron.training import async_utils, checkpointing, training
from torch import Tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.hf.source import Source
from mindspeed_adapter.patching.swap import swapped
from mindspeed_adapter.platforms.devices import default_device
from mindspeed_adapter.rl import truncation
from mindspeed_adapter.rl.batching import share
from mindspeed_adapter.rl.objective import METRICS, Trajectory, response_loss
from mindspeed_adapter.rl.scoring import ENTROPY, SAMPLED, SUPPORT, WHOLE, Batch
from mindspeed_adapter.training.gpt import configure
from mindspeed_adapter.training.reference import Reference

Packs = list[list[Trajectory]]
Scores = dict[int, Tensor]  # By a sample's `id`. Only the last stage has any.


class Trainer:
    """Every method is a collective."""

    def __init__(self, args: Namespace, store: Any = None) -> None:
        self.args, self.vocabulary = args, Source(args.hf_model).options["vocab_size"]
        run_config, initialize = configure(args)
        initialize(store=store)
        self.model, self.optimizer, self.schedule = training.setup_model_and_optimizer(
            ModelType.encoder_or_decoder,
            checkpointing_context={},
            cfg_container=run_config,
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        config = get_model_config(self.model[0])
        config.variable_seq_lengths = True
        config.grad_scale_func = self.optimizer.scale_loss
        config.finalize_model_grads_func = finalize_model_grads
        if args.overlap_grad_reduce:
            holds = [chunk.no_sync for chunk in self.model]
            config.no_sync_func = holds if len(holds) > 1 else holds[0]
        self.reference = self._read_reference() if args.use_kl_loss else None

    def train(self, samples: list[Trajectory]) -> list[dict[str, float]]:
        """One step for each `--global-batch-size` samples. Returns each step's metrics."""
        size, steps = self.args.global_batch_size, []
        for start in range(0, len(samples), size):
            batch = samples[start : start + size]
            if self.args.rollout_calculate_per_token_loss:
                counts = [len(sample.places) for sample in batch]
                for sample, count in zip(batch, counts, strict=True):
                    sample.weight = count * size / max(sum(counts), 1)
            shares = share(self.args, [len(sample.tokens) for sample in batch])
            steps.append(
                [[batch[i] for i in pack] for pack in shares[mpu.get_data_parallel_rank()]]
            )
        old, ref = self.log_probabilities(*steps), {}
        if self.reference is not None:
            with self.reference.in_place_of(self.model):
                ref = self.log_probabilities(*steps, is_reference=True)
        return [self.update(self.backward(packs, old, ref)) for packs in steps]

    @torch.no_grad()
    def log_probabilities(self, *steps: Packs, is_reference: bool = False) -> Scores:
        """Under top-p or top-k, the policy's pass also fixes each sample's `support`."""
        found = {}

        def keep(pack: list[Trajectory], batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
            for sample, where in zip(pack, batch.responses, strict=True):
                own = scores[:, where]
                found[id(sample)] = own[SAMPLED]
                if truncation.is_on(self.args) and sample.support is None:
                    sample.support = own[SUPPORT].long().cpu()
                    if sample.engine:  # An engine scores against the whole vocabulary.
                        engine = own.new_tensor(sample.engine) + own[SAMPLED] - own[WHOLE]
                        sample.engine = engine.tolist()
            return scores.new_zeros(()), scores.new_zeros(())

        for packs in steps:
            self._run(packs, keep, is_training=False, is_reference=is_reference)
        return found

    def backward(self, packs: Packs, old: Scores, ref: Scores) -> dict[str, float]:
        """Leave the gradient of the step's mean loss in the model, and return its metrics."""
        args = self.args

        def loss(pack: list[Trajectory], batch: Batch, scores: Tensor) -> tuple[Tensor, Tensor]:
            # An empty packed sequence has a graph too.
            sums = scores[:, :0].sum().expand(len(METRICS))
            for s, where in zip(pack, batch.responses, strict=True):
                now, entropy = scores[SAMPLED, where], scores[ENTROPY, where]
                sums = sums + s.weight * response_loss(
                    args, s, now, entropy, old[id(s)], ref.get(id(s))
                )
            means = sums / args.global_batch_size
            # Megatron averages over micro-batches and data-parallel ranks. These must add up.
            return means[0] * len(packs) * args.data_parallel_size, means.detach()

        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        zeros = torch.zeros(len(METRICS), device=default_device())
        totals = sum(self._run(packs, loss, is_training=True), zeros)
        dist.all_reduce(totals)
        totals /= args.tensor_model_parallel_size * args.context_parallel_size
        return dict(zip(METRICS, totals.tolist(), strict=True))

    def update(self, metrics: dict[str, float]) -> dict[str, float]:
        is_applied, norm, _ = self.optimizer.step()
        metrics["grad_norm"] = float(norm or 0)
        if is_applied and not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            raise AdapterError(
                f"The loss or its gradient is not finite, so nothing was sent or saved: {metrics}. "
                "Resume with a lower --lr."
            )
        if is_applied:  # fp16 skips a step that overflows.
            self.schedule.step(increment=self.args.global_batch_size)
        return metrics

    def save(self, rollouts: int, prompts: int, is_last: bool) -> None:
        """A checkpoint counts rollouts as its iterations, and prompts as its samples."""
        async_utils.maybe_finalize_async_save(blocking=True)
        self.args.consumed_train_samples = prompts
        checkpointing.save_checkpoint(rollouts, self.model, self.optimizer, self.schedule, 0, {})
        async_utils.maybe_finalize_async_save(blocking=is_last, terminate=is_last)

    def _run(
        self, packs: Packs, finish: Callable, is_training: bool, is_reference: bool = False
    ) -> list[Tensor]:
        is_replayed = self.args.use_rollout_routing_replay and not is_reference

        def forward_step(source: Iterator[list[Trajectory]], model: Any) -> tuple[Tensor, Callable]:
            batch = Batch(self.args, pack := next(source), self.vocabulary, is_replayed)
            return batch.forward(model), partial(finish, pack, batch)

        for chunk in self.model:
            chunk.train(is_training)
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(packs) for _ in self.model],
            model=self.model,
            num_microbatches=len(packs),
            seq_length=self.args.seq_length,
            micro_batch_size=1,
            forward_only=not is_training,
        )

    def _read_reference(self) -> Reference:
        """It is loaded into the model, and then changes places with the policy's weights."""
        args, reference = self.args, Reference()
        reference.hold(self.model)
        origin = {"load": None, "pretrained_checkpoint": args.ref_load or args.hf_model}
        fresh = {"ckpt_step": None, "consumed_train_samples": 0, "finetune": True}
        with swapped(args, **origin, **fresh, exit_on_missing_checkpoint=False):
            checkpointing.load_checkpoint(self.model, None, None)
        reference.exchange(self.model)
        return reference

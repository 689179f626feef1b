"""A packed sequence's forward pass: the log-probability and entropy of each response token."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from megatron.core import mpu, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindspeed_adapter.layers.loss import through_output_layer
from mindspeed_adapter.layers.token_layout import cp_shard
from mindspeed_adapter.ops.cross_entropy import soft_cap
from mindspeed_adapter.platforms.devices import default_device
from mindspeed_adapter.rl import replay, truncation
from mindspeed_adapter.rl.batching import padded
from mindspeed_adapter.rl.objective import Trajectory

CHUNK = 1024  # Tokens whose logits exist at once, without --loss-chunk-size.
NEVER = -1e9  # A logit. Infinity would make NaN of the entropy.
# The rows of a forward pass's result. Only the first two have gradients.
SAMPLED, ENTROPY, WHOLE, SUPPORT = range(4)


class Batch:
    """Samples end to end, and this context-parallel rank's T tokens of them."""

    def __init__(
        self, args: Namespace, samples: list[Trajectory], vocabulary: int, is_replayed: bool
    ) -> None:
        self.args, self.vocabulary = args, vocabulary
        self.group, device = mpu.get_context_parallel_group(), default_device()
        cp = args.context_parallel_size
        starts = list(accumulate((padded(len(s.tokens), cp) for s in samples), initial=0))
        # So that the allocator sees few sizes.
        multiple = args.data_pad_size_multiplier * cp * args.tensor_model_parallel_size
        self.length = starts[-1] + -starts[-1] % multiple or multiple
        tokens, positions, is_scored, is_real, support = torch.zeros(5, self.length).long()
        self.responses = []  # Each sample's trained places.
        for sample, start in zip(samples, starts, strict=False):
            stop = start + len(sample.tokens)
            tokens[start:stop] = torch.tensor(sample.tokens)
            is_real[start:stop] = 1
            positions[start:stop] = torch.arange(stop - start)
            places = start + torch.tensor(sample.places, dtype=torch.int64)
            self.responses.append(places.to(device))
            is_scored[places] = 1
            if sample.support is not None:
                support[places] = sample.support
        cu_seqlens = torch.tensor(sorted({*starts, self.length}), dtype=torch.int32)
        whole = torch.stack((tokens, positions, tokens.roll(-1), torch.arange(self.length)))
        marks = torch.stack((is_scored, is_real, support))
        own = cp_shard(torch.cat((whole, marks)), 1, self.group, cu_seqlens)
        own[4, 0] = 1  # A rank with no response token still takes part in the collectives.
        self.rows = own[4].nonzero()[:, 0].to(device)
        self.tokens, self.positions, self.labels, self.places = own[:4].to(device)
        self.padding = (own[5:6] == 0).to(device) if args.num_experts else None
        is_known = any(sample.support is not None for sample in samples)
        self.support = own[6].clamp(min=1).to(device) if is_known else None
        self.routes = replay.choices(args, samples, starts, own[3]) if is_replayed else None
        longest, cu_seqlens = int(cu_seqlens.diff().max()), cu_seqlens.to(device)
        self.documents = PackedSeqParams(
            "thd", cu_seqlens, cu_seqlens, max_seqlen_q=longest, max_seqlen_kv=longest
        )

    def forward(self, model: Any) -> Tensor:
        """On the last stage, [4, length]: the scores at every place, alike on all its ranks."""
        replay.follow(model, self.routes)
        output = model(
            self.tokens[None],
            self.positions[None],
            None,
            packed_seq_params=self.documents,
            padding_mask=self.padding,
            output_processor=partial(through_output_layer, self._scores),
        )
        if self.routes is not None and output.requires_grad:
            # Other micro-batches may go forward before this one's layers are recomputed.
            routes = self.routes
            output.register_hook(lambda _: replay.follow(model, routes))
        return output

    def _scores(self, hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
        """hidden: [T, 1, H]. weight: [V / TP, H]."""
        first = group.rank() * len(weight)
        columns = torch.arange(first, first + len(weight), device=weight.device)
        # Megatron pads the vocabulary with rows that the engine does not have.
        logits_of = partial(_logits, columns >= self.vocabulary, self.args)
        if torch.is_grad_enabled():
            weight = weight.float()  # The chunks' gradients are then summed in fp32.
        size, summaries, counts = self.args.loss_chunk_size or CHUNK, [], []
        chunks = zip(hidden[self.rows, 0].split(size), self.rows.split(size), strict=True)
        for h, rows in chunks:
            floor, count = None, torch.zeros_like(rows)
            if truncation.is_on(self.args):
                known = None if self.support is None else self.support[rows]
                with torch.no_grad():
                    floor, count = truncation.floors(self.args, logits_of(h, weight), known, group)
            inputs = (logits_of, h, weight, self.labels[rows] - first, floor)
            summaries.append(checkpoint(_summary, *inputs, use_reentrant=False))
            counts.append(count)
        every = tensor_parallel.gather_from_tensor_model_parallel_region(
            torch.cat(summaries, 1)[..., None], group=group
        )
        totals, picked, means, kept = every  # Each [rows, TP].
        total, logit = totals.logsumexp(1), picked.sum(1)
        entropy = total - (totals.softmax(1) * means).sum(1)
        whole = (logit - total).detach()
        own = torch.stack((logit - kept.logsumexp(1), entropy, whole, torch.cat(counts).float()))
        scores = own.new_zeros(len(own), self.length).index_copy(1, self.places[self.rows], own)
        # Every rank then computes the same loss, and backward reaches only its own tokens.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(scores, group=self.group)


def _logits(is_padding: Tensor, args: Namespace, hidden: Tensor, weight: Tensor) -> Tensor:
    logits = soft_cap(hidden @ weight.to(hidden.dtype).T, args.output_logit_softcapping)
    return (logits.float() / args.rollout_temperature).masked_fill(is_padding, NEVER)


def _summary(
    logits_of: Callable, hidden: Tensor, weight: Tensor, y: Tensor, floor: Tensor | None
) -> Tensor:
    """[4, rows]. Over this slice of the vocabulary: the logsumexp, y's logit, the mean logit, and
    the logsumexp of those that reach `floor` or are y's. y counts from the slice's start.
    """
    logits, y = logits_of(hidden, weight), y[:, None]
    nearest = y.clamp(0, logits.shape[1] - 1)
    picked = (logits.gather(1, nearest) * (nearest == y))[:, 0]
    kept = total = logits.logsumexp(1)
    if floor is not None:
        is_cut = (logits < floor[:, None]) & (torch.arange(logits.shape[1], device=y.device) != y)
        kept = logits.masked_fill(is_cut, NEVER).logsumexp(1)
    return torch.stack((total, picked, (logits.softmax(1) * logits).sum(1), kept))

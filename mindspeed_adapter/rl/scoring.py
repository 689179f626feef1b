"""A packed sequence's forward pass: the log-probability and entropy of each response token."""

from argparse import Namespace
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
from mindspeed_adapter.rl.batching import padded
from mindspeed_adapter.rl.objective import Sample

# A rank's share of a packed sequence is a multiple of this, so that the allocator sees few sizes.
ROWS = 128
CHUNK = 1024  # Tokens whose logits exist at once, without --loss-chunk-size.
NEVER = -1e9  # A logit. Infinity would make NaN of the entropy.


class Batch:
    """Samples end to end, and this context-parallel rank's T tokens of them."""

    def __init__(self, args: Namespace, samples: list[Sample], vocabulary: int) -> None:
        self.args, self.vocabulary = args, vocabulary
        self.group, device = mpu.get_context_parallel_group(), default_device()
        cp = args.context_parallel_size
        starts = list(accumulate((padded(len(s.tokens), cp) for s in samples), initial=0))
        multiple = ROWS * cp * args.tensor_model_parallel_size
        self.length = starts[-1] + -starts[-1] % multiple or multiple
        tokens, positions, is_scored, is_real = torch.zeros(4, self.length, dtype=torch.int64)
        self.responses = []  # Where each sample's response is predicted: one token earlier.
        for sample, start in zip(samples, starts, strict=False):
            stop = start + len(sample.tokens)
            tokens[start:stop] = torch.tensor(sample.tokens)
            is_real[start:stop] = 1
            positions[start:stop] = torch.arange(stop - start)
            self.responses.append(slice(start + sample.prompt_length - 1, stop - 1))
            is_scored[self.responses[-1]] = 1
        cu_seqlens = torch.tensor(sorted({*starts, self.length}), dtype=torch.int32)
        whole = torch.stack((tokens, positions, tokens.roll(-1), torch.arange(self.length)))
        own = cp_shard(
            torch.cat((whole, is_scored[None], is_real[None])), 1, self.group, cu_seqlens
        )
        own[4, 0] = 1  # A rank with no response token still takes part in the collectives.
        self.rows = own[4].nonzero()[:, 0].to(device)
        self.tokens, self.positions, self.labels, self.places = own[:4].to(device)
        self.padding = (own[5:] == 0).to(device) if args.num_experts else None
        longest, cu_seqlens = int(cu_seqlens.diff().max()), cu_seqlens.to(device)
        self.documents = PackedSeqParams(
            "thd", cu_seqlens, cu_seqlens, max_seqlen_q=longest, max_seqlen_kv=longest
        )

    def forward(self, model: Any) -> Tensor:
        """On the last stage, [2, length]: both scores at every place, alike on all its ranks."""
        return model(
            self.tokens[None],
            self.positions[None],
            None,
            packed_seq_params=self.documents,
            padding_mask=self.padding,
            output_processor=partial(through_output_layer, self._scores),
        )

    def _scores(self, hidden: Tensor, weight: Tensor, group: Any) -> Tensor:
        """hidden: [T, 1, H]. weight: [V / TP, H]."""
        first = group.rank() * len(weight)
        columns = torch.arange(first, first + len(weight), device=weight.device)
        # Megatron pads the vocabulary with rows that the engine does not have.
        summarise = partial(_summary, columns, self.vocabulary, self.args)
        size = self.args.loss_chunk_size or CHUNK
        if torch.is_grad_enabled():
            weight = weight.float()  # The chunks' gradients are then summed in fp32.
        chunks = zip(
            hidden[self.rows, 0].split(size), self.labels[self.rows].split(size), strict=True
        )
        summaries = [checkpoint(summarise, h, weight, y, use_reentrant=False) for h, y in chunks]
        every = tensor_parallel.gather_from_tensor_model_parallel_region(
            torch.cat(summaries, 1)[..., None], group=group
        )
        totals, picked, means = every  # Each [rows, TP].
        total = totals.logsumexp(1)
        own = torch.stack((picked.sum(1) - total, total - (totals.softmax(1) * means).sum(1)))
        scores = own.new_zeros(2, self.length).index_copy(1, self.places[self.rows], own)
        # Every rank then computes the same loss, and backward reaches only its own tokens.
        return tensor_parallel.reduce_from_tensor_model_parallel_region(scores, group=self.group)


def _summary(
    columns: Tensor, vocabulary: int, args: Namespace, hidden: Tensor, weight: Tensor, y: Tensor
) -> Tensor:
    """[3, rows]: over this slice of the vocabulary, the logsumexp, y's logit and the mean logit."""
    logits = soft_cap(hidden @ weight.to(hidden.dtype).T, args.output_logit_softcapping)
    logits = (logits.float() / args.rollout_temperature).masked_fill(columns >= vocabulary, NEVER)
    local = (y - columns[0])[:, None]
    nearest = local.clamp(0, len(columns) - 1)
    picked = (logits.gather(1, nearest) * (nearest == local))[:, 0]
    return torch.stack((logits.logsumexp(1), picked, (logits.softmax(1) * logits).sum(1)))

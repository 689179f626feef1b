"""DeepSeek's sparse attention: MLA on the keys that an indexer chooses."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core.utils import get_pg_size
from torch import Tensor

from mindspeed_adapter.layers.indexer import Indexer
from mindspeed_adapter.layers.mla import MLASelfAttention
from mindspeed_adapter.layers.norm import Norm
from mindspeed_adapter.layers.recompute import CheckpointWithoutOutput
from mindspeed_adapter.layers.rope import rotate
from mindspeed_adapter.layers.te.linear import whole_linear
from mindspeed_adapter.layers.whole_sequence import Batch, WholeSequence
from mindspeed_adapter.ops.sparse_attention import attention_by_key, sparse_attention

KEY_EPSILON = 1e-6


class TokenIndexer(Indexer):
    def __init__(self, config: Any, group: Any, layer_number: int) -> None:
        super().__init__(config, group, layer_number)
        width, plain = config.dsa_indexer_head_dim, copy.copy(config)
        plain.normalization, plain.layernorm_zero_centered_gamma = "LayerNorm", False
        self.linear_wk = whole_linear(config, group, config.hidden_size, width)
        self.k_norm = Norm(plain, width, KEY_EPSILON)

    def keys(self, hidden: Tensor, sequence: WholeSequence, rotate: Callable) -> Tensor:
        keys = rotate(self.k_norm(self.linear_wk(hidden)[0]).unsqueeze(2)).squeeze(2)
        return sequence.over_cp(sequence.over_tp(keys))


class SparseMLA(MLASelfAttention):
    """The up-projection of keys is absorbed into the queries, and that of values comes last.

    `chooser` is the number of the layer whose choice it takes, or None for its own. `is_shared`
    says that a later layer takes that too.
    """

    def __init__(self, *args: Any, chooser: int | None, is_shared: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self.chooser, self.is_shared = chooser, is_shared
        if chooser is None:
            indexer = TokenIndexer(self.config, self.tp_group, self.layer_number)
            self.core_attention.indexer = indexer  # Where Megatron's is stored.
            indexer.requires_grad_(bool(self.config.dsa_indexer_loss_coeff))

    def forward(
        self, hidden: Tensor, *, attention_bias: Batch, packed_seq_params: Any = None, **others: Any
    ) -> tuple[Tensor, Tensor | None]:
        """hidden: [S / CP, B, H], and / TP under sequence parallelism. Returns the same."""
        config, batch, rank = self.config, attention_bias, self.config.kv_lora_rank
        sequence = WholeSequence(self, hidden, packed_seq_params, others.get("inference_context"))
        freqs, mscale = self._freqs(hidden, sequence.length, None, packed_seq_params)
        q_latent = self.q_layernorm(self.linear_q_down_proj(hidden)[0])
        widths = (config.qk_head_dim, config.qk_pos_emb_head_dim)
        latent, key = self.linear_kv_down_proj(hidden)[0].split((rank, widths[1]), -1)
        key = self._rotate(sequence.over_tp(key).unsqueeze(2), freqs, mscale).squeeze(2)
        kv = torch.cat((sequence.over_tp(self.kv_layernorm(latent)), key), -1)
        kv = sequence.over_cp(sequence.for_all_heads(kv))

        if self.chooser is None:
            pairs = config.dsa_indexer_rope_interleaved
            turn = partial(rotate, freqs=sequence.own(freqs), mscale=mscale, interleaved=pairs)
            indexer = self.core_attention.indexer
            indices, chosen = indexer(hidden, q_latent, sequence, partial(turn, from_halves=pairs))
            if self.is_shared:
                batch.indices[self.layer_number] = indices
        else:
            indices, chosen = batch.indices[self.chooser], None

        to_keys, to_values = self._up_projections(hidden, sequence)
        q_plain, q_rotary = self._by_head(self.linear_q_up_proj, q_latent, widths)
        absorbed = CheckpointWithoutOutput()  # Three times as wide as what it is made of.
        q = absorbed.checkpoint(_absorb, q_plain, self._rotate(q_rotary, freqs, mscale), to_keys)
        out = sparse_attention(q, kv, indices, self.softmax_scale, rank)
        if chosen is not None:
            attention = attention_by_key(q, kv, indices, self.softmax_scale)
            out = indexer.attach_loss(out, chosen, attention, sequence, batch.padding)
        absorbed.discard_output_and_register_recompute(out)
        return self.linear_proj(torch.einsum("sbnc,cnv->sbnv", out, to_values).flatten(2))

    def _up_projections(self, like: Tensor, sequence: WholeSequence) -> tuple[Tensor, ...]:
        """[C, N / TP, D] and [C, N / TP, Dv].

        They are the layer's output for the identity, so that any LoRA factors are in them.
        """
        config, rank = self.config, self.config.kv_lora_rank
        rows = rank + -rank % get_pg_size(sequence.sp)
        identity = torch.eye(rows, rank, dtype=like.dtype, device=like.device)[:, None]
        matrix = self.linear_kv_up_proj(sequence.own(identity))[0][:rank, 0]
        widths = (config.qk_head_dim, config.v_head_dim)
        return matrix.unflatten(1, (-1, sum(widths))).split(widths, -1)


def _absorb(plain: Tensor, rotary: Tensor, to_keys: Tensor) -> Tensor:
    return torch.cat((torch.einsum("sbnd,cnd->sbnc", plain, to_keys), rotary), -1)

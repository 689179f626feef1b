"""DeepSeek-V4's attention: one softmax over a window of tokens and over pooled blocks of them."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings import YarnRotaryEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from mindspeed_adapter.indexers import INDEXED_RATIO
from mindspeed_adapter.layers.indexer import Indexer
from mindspeed_adapter.layers.norm import Norm
from mindspeed_adapter.layers.sharded import Sharded
from mindspeed_adapter.layers.te.linear import whole_linear
from mindspeed_adapter.layers.whole_sequence import Batch, WholeSequence
from mindspeed_adapter.ops.dispatch import recomputed
from mindspeed_adapter.ops.rope import rope
from mindspeed_adapter.ops.sparse_attention import attention_by_key, sparse_attention
from mindspeed_adapter.parallel.layout import TokenLayout
from mindspeed_adapter.platforms.devices import upload


class Places(NamedTuple):
    """A document's last block may be short. No query sees it."""

    tokens: Tensor  # [S / CP]: this rank's, in the sequence,
    positions: Tensor  # and in their documents.
    first_blocks: Tensor  # [S / CP]: of their documents.
    members: Tensor  # [blocks, ratio]: tokens of the sequence.
    starts: Tensor  # [blocks]: the first member's position in its document.


@functools.lru_cache(16)
def _places(layout: TokenLayout, rank: int, ratio: int, device: torch.device) -> Places:
    with torch.inference_mode(False):  # They outlive the call, and training may use them next.
        documents = list(pairwise((0, *layout.ends)))
        firsts = torch.cat([torch.arange(a, b, ratio) for a, b in documents])
        starts = torch.cat([torch.arange(0, b - a, ratio) for a, b in documents])
        members = (firsts[:, None] + torch.arange(ratio)).clamp(max=layout.ends[-1] - 1)
        tokens, positions = layout.positions([rank]), layout.positions_in_documents(rank)
        own = (tokens, positions, torch.searchsorted(firsts, tokens - positions))
        return Places(*(upload(x, device) for x in (*own, members, starts)))


@functools.cache
def _frequencies(width: int, **settings: float) -> Tensor:
    with torch.inference_mode(False):
        angles, _ = YarnRotaryEmbedding(width, **settings)(2, packed_seq=True)
        return angles[1, 0, 0, : width // 2].repeat_interleave(2)


def _rotation(config: Any, ratio: int, positions: Tensor) -> Callable:
    """It turns the last channels of [S, B, N, D]. YaRN serves compressing layers, with no scale."""
    settings = {"rotary_base": config.compress_rope_theta if ratio else config.rotary_base}
    if ratio and config.rope_type == "yarn":
        settings["scaling_factor"] = config.rotary_scaling_factor
        names = ("original_max_position_embeddings", "beta_fast", "beta_slow")
        settings |= {name: getattr(config, name) for name in names}
    width = config.qk_pos_emb_head_dim
    angles = (positions[:, None].float() * _frequencies(width, **settings))[:, None, None]
    cos, sin = (x.to(config.params_dtype) for x in (angles.cos(), angles.sin()))

    def rotate(x: Tensor, back: bool = False) -> Tensor:
        plain, turned = x.split((x.shape[3] - width, width), -1)
        return torch.cat((plain, rope(turned, cos, -sin if back else sin, interleaved=True)), -1)

    return rotate


class Compressor(Sharded):
    """Pools each block under a softmax gate. Indexed blocks also pool the block before them."""

    def __init__(self, config: Any, group: Any, ratio: int, width: int) -> None:
        super().__init__(config, group)
        self.ratio, wide = ratio, width * (1 + (ratio == INDEXED_RATIO))
        self.linear_wkv = whole_linear(config, group, config.hidden_size, wide)
        self.linear_wgate = whole_linear(config, group, config.hidden_size, wide)
        self.ape = self.parameter(config.init_method, ratio, wide)
        self.norm = Norm(config, width, config.layernorm_epsilon)

    def forward(self, hidden: Tensor, sequence: WholeSequence) -> Tensor:
        """The whole sequence's blocks: [blocks, B, D]."""
        places = _places(sequence.layout, sequence.cp.rank(), self.ratio, hidden.device)
        both = torch.cat((self.linear_wkv(hidden)[0], self.linear_wgate(hidden)[0]), -1)
        inputs = (sequence.over_cp(sequence.over_tp(both)), self.ape, places)
        pooled = recomputed(_pool, *inputs)
        rotate = _rotation(self.config, self.ratio, places.starts)
        return rotate(self.norm(pooled).unsqueeze(2)).squeeze(2)


def _pool(both: Tensor, ape: Tensor, places: Places) -> Tensor:
    members = both.index_select(0, places.members.flatten()).unflatten(0, places.members.shape)
    kv, gate = members.float().chunk(2, -1)
    gate = gate + ape[:, None]
    if len(ape) == INDEXED_RATIO:  # The first half of the channels is for the next block.
        (next_kv, kv), (next_gate, gate) = kv.chunk(2, -1), gate.chunk(2, -1)
        is_first = (places.starts == 0)[:, None, None, None]
        kv = torch.cat((next_kv.roll(1, 0), kv), 1)
        gate = torch.cat((next_gate.roll(1, 0).masked_fill(is_first, -torch.inf), gate), 1)
    return (kv * gate.softmax(1)).sum(1).to(both.dtype)


class BlockIndexer(Indexer):
    ratio = INDEXED_RATIO

    def __init__(self, config: Any, group: Any, layer_number: int) -> None:
        super().__init__(config, group, layer_number)
        self.compressor = Compressor(config, group, self.ratio, config.dsa_indexer_head_dim)

    def keys(self, hidden: Tensor, sequence: WholeSequence, rotate: Callable) -> Tensor:
        return self.compressor(hidden, sequence)


class CompressedAttention(Sharded):
    """One head is both key and value. TP splits the queries' heads and the output's groups."""

    def __init__(
        self, config: Any, layer_number: int, pg_collection: Any, ratio: int, **_: Any
    ) -> None:
        super().__init__(config, group := pg_collection.tp)
        self.pg_collection, self.ratio = pg_collection, ratio
        hidden, heads, width = config.hidden_size, config.num_attention_heads, config.qk_head_dim
        rank, outputs = config.q_lora_rank, config.o_groups * config.o_lora_rank
        shared = {"config": config, "bias": False, "skip_bias_add": True, "tp_group": group}
        self.linear_q_down_proj = whole_linear(config, group, hidden, rank)
        self.q_norm = Norm(config, rank, config.layernorm_epsilon)
        self.linear_q_up_proj = ColumnParallelLinear(
            rank, heads * width, init_method=config.init_method, **shared
        )
        self.linear_kv_proj = whole_linear(config, group, hidden, width)
        self.kv_norm = Norm(config, width, config.layernorm_epsilon)
        self.attn_sink = self.parameter(torch.nn.init.zeros_, heads // group.size(), is_split=True)
        shape = (outputs // group.size(), heads * width // config.o_groups)
        self.linear_o_group_proj = self.parameter(config.init_method, *shape, is_split=True)
        method = config.output_layer_init_method
        self.linear_proj = RowParallelLinear(
            outputs, hidden, init_method=method, input_is_parallel=True, **shared
        )
        if ratio:
            self.compressor = Compressor(config, group, ratio, width)
        if ratio == INDEXED_RATIO:
            self.indexer = BlockIndexer(config, group, layer_number)
            self.indexer.requires_grad_(bool(config.dsa_indexer_loss_coeff))

    def forward(
        self, hidden: Tensor, *, attention_bias: Batch, packed_seq_params: Any = None, **others: Any
    ) -> tuple[Tensor, Tensor | None]:
        """hidden: [S / CP, B, H], and / TP under sequence parallelism. Returns the same."""
        config, width, ratio = self.config, self.config.qk_head_dim, self.ratio
        sequence = WholeSequence(self, hidden, packed_seq_params, others.get("inference_context"))
        places = _places(sequence.layout, sequence.cp.rank(), ratio or 1, hidden.device)
        rotate = _rotation(config, ratio, places.positions)
        q_latent = self.q_norm(self.linear_q_down_proj(hidden)[0])
        q = self.linear_q_up_proj(q_latent)[0].unflatten(2, (-1, width))
        q = rotate(F.rms_norm(q.float(), (width,), None, config.layernorm_epsilon).to(q.dtype))
        kv = sequence.over_tp(self.kv_norm(self.linear_kv_proj(hidden)[0]))
        kv = sequence.over_cp(rotate(kv[:, :, None])[:, :, 0])

        back, chosen = torch.arange(config.sliding_window_size, device=q.device), None
        window = torch.where(back <= places.positions[:, None], places.tokens[:, None] - back, -1)
        indices = window.int()[:, None].expand(-1, q.shape[1], -1)
        if ratio == INDEXED_RATIO:
            own = _rotation(config, ratio, sequence.own(places.positions))
            blocks, chosen = self.indexer(hidden, q_latent, sequence, own)
        elif ratio:
            longest = max(b - a for a, b in pairwise((0, *sequence.layout.ends)))
            every = torch.arange(longest // ratio, device=q.device)
            is_seen = every < (places.positions[:, None] + 1) // ratio
            blocks = torch.where(is_seen, places.first_blocks[:, None] + every, -1).int()[:, None]
        if ratio:
            blocks = torch.where(blocks < 0, blocks, blocks + len(kv)).expand(-1, q.shape[1], -1)
            indices = torch.cat((indices, blocks), -1)
            kv = torch.cat((kv, self.compressor(hidden, sequence)))

        inputs = (q, sequence.for_all_heads(kv), indices, width**-0.5)
        out = sparse_attention(*inputs, width, self.attn_sink)
        if chosen is not None:
            attention = attention_by_key(*inputs, self.attn_sink)[..., len(back) :].contiguous()
            out = self.indexer.attach_loss(out, chosen, attention, sequence, attention_bias.padding)
        weight = self.linear_o_group_proj.unflatten(0, (-1, config.o_lora_rank))
        groups = rotate(out, back=True).flatten(2).unflatten(2, (len(weight), -1))
        return self.linear_proj(torch.einsum("sbgd,grd->sbgr", groups, weight).flatten(2))

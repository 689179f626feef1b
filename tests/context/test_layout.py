"""The token layout, the tiles that follow from it, and what is refused, all in one process."""

from dataclasses import fields

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_token_prediction import roll_tensor

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.layers.attention import FlashAttention
from mindspeed_adapter.layers.token_layout import packed_freqs
from mindspeed_adapter.ops.attention_packed import packed_attention
from mindspeed_adapter.parallel.layout import TokenLayout
from mindspeed_adapter.parallel.visibility import chunk_order, visible_tiles

SIZES = {"num_layers": 2, "hidden_size": 48, "num_attention_heads": 6}


def test_the_zigzag_is_megatrons_and_padded_documents_are_split_as_transformer_engine_does():
    assert TokenLayout.of(8, 2).positions([0, 1]).tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
    assert TokenLayout.of(12, 2, [0, 4, 12]).positions([0]).tolist() == [0, 3, 4, 5, 10, 11]
    assert TokenLayout.of(12, 2, [3, 8]).positions([0]).tolist() == [0, 1, 6, 7, 8, 11]
    assert TokenLayout.of(6, 2, [4], is_contiguous=True).positions([1]).tolist() == [3, 4, 5]


def seen(layout, rank, window=None):
    """How often each score is computed, [S / CP, S]."""
    counts = torch.zeros(layout.ends[-1] // layout.size, layout.ends[-1])

    def order(rank):
        return (chunk_order(layout, rank, torch.device("cpu")) or [torch.arange(len(counts))])[0]

    for source, calls in enumerate(visible_tiles(layout, rank, True, window)):
        for tiles in calls:
            for rows, columns in zip(tiles.rows.ranges, tiles.columns.ranges, strict=True):
                tile = torch.ones(len(rows), len(columns))
                diagonal = len(columns) - len(rows)
                tile = tile.tril(diagonal) if tiles.causal else tile
                tile = tile if tiles.window is None else tile.triu(diagonal - tiles.window)
                assert tile.any(0).all() and tile.any(1).all()  # Nothing hidden is visited.
                keys = layout.positions([source])[order(source)][list(columns)]
                counts[order(rank)[list(rows), None], keys] += tile
    return counts


@pytest.mark.parametrize("ends", [range(8, 400, 8), (5, 70, 200, 203, 390)], ids=["padded", "not"])
def test_packed_tiles_are_slices(ends):
    layout = TokenLayout.of(400, 4, ends)
    calls = [
        x for rank in range(4) for each in visible_tiles(layout, rank, True, None) for x in each
    ]
    indices = [side.index(torch.device("cpu")) for x in calls for side in (x.rows, x.columns)]
    assert {type(index) for index in indices} == {slice}


@given(st.lists(st.integers(0, 48), max_size=6), st.integers(2, 4), st.none() | st.integers(0, 48))
def test_tiles_cover_each_visible_score_once(ends, size, window):
    layout, tokens = TokenLayout.of(48, size, sorted(ends)), torch.arange(48)
    documents = torch.bucketize(tokens, torch.tensor(layout.ends), right=True)
    age = tokens[:, None] - tokens
    visible = (
        (documents[:, None] == documents) & (age >= 0) & (age <= (48 if window is None else window))
    )
    for rank in range(size):
        assert seen(layout, rank, window).equal(visible[layout.positions([rank])].float())


def test_every_rank_has_the_same_causal_work_at_every_step():
    layout = TokenLayout.of(64, 4)
    for rank in range(4):
        work = [seen(layout, rank)[:, layout.positions([source])].sum() for source in range(4)]
        assert work == [136 if source == rank else 128 for source in range(4)]


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def pack(*values, **more):
    settings = {"cu_seqlens_q": offsets(*values), "cu_seqlens_kv": offsets(*values)}
    return PackedSeqParams(**{"qkv_format": "thd"} | settings | more)


def with_own_cp_size(params):
    params.local_cp_size = 2
    return params


def test_a_pack_shifts_as_in_megatron():
    x, params = torch.arange(1, 10)[None], pack(0, 1, 5, 9)
    wanted = roll_tensor.__wrapped__(x, packed_seq_params=params)
    assert all(map(torch.equal, roll_tensor(x, packed_seq_params=params), wanted))


def test_angles_restart_with_each_document_unless_there_is_one_for_each_token():
    table, cu_seqlens = torch.arange(5.0), offsets(0, 2, 5)
    assert packed_freqs(table[:3], 5, cu_seqlens, None).tolist() == [0, 1, 0, 1, 2]
    assert packed_freqs(table, 5, cu_seqlens, None).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(AdapterError, match="max_seqlen_q"):
        packed_freqs(table[:2], 5, cu_seqlens, None)
    cu_seqlens[1] = 3  # A caller may fill the same tensor again.
    assert packed_freqs(table[:3], 5, cu_seqlens, None).tolist() == [0, 1, 2, 0, 1]


def attention(mask_type=AttnMaskType.causal, **options):
    config = TransformerConfig(**SIZES, attention_dropout=0, **options)
    return FlashAttention(config, 1, mask_type, "self")


PADDED = {f"cu_seqlens_{side}_padded": offsets(0, 4, 8) for side in ("q", "kv")}


def test_padding_between_and_after_documents_reaches_no_real_token():
    x, real = torch.randn(10, 6, 8), [0, 1, 2, 4, 5]
    padded = attention()(x, x, x, None, packed_seq_params=pack(0, 3, 5, **PADDED))
    bare = attention()(x[real], x[real], x[real], None, packed_seq_params=pack(0, 3, 5))
    torch.testing.assert_close(padded[real], bare)


@pytest.mark.parametrize(
    ("params", "mask", "cause"),
    [
        (pack(0, 5, 3, 8), None, "cu_seqlens must rise"),
        (pack(0, 9), None, "at most the 8 tokens"),
        (pack(0, 8), torch.zeros(1, 1, 8, 8).bool(), "no attention mask"),
        (pack(0, 8, qkv_format="sbhd"), None, "thd"),
        (pack(0, 8, cu_seqlens_kv=offsets(0, 2, 8)), None, "the same documents"),
        (with_own_cp_size(pack(0, 8)), None, "no local_cp_size"),
        (pack(0, 3, 5, **PADDED), None, "causal attention if documents are padded"),
    ],
)
def test_a_pack_that_cannot_be_right_is_refused(params, mask, cause):
    x = torch.ones(8, 6, 8)
    with pytest.raises(AdapterError, match=cause):
        attention(AttnMaskType.no_mask)(x, x, x, mask, packed_seq_params=params)


def test_other_misuse_is_refused():
    x = torch.ones(8, 1, 6, 8)
    with pytest.raises(AdapterError, match="gave the model no documents"):
        attention(reset_attention_mask=True)(x, x, x, None)
    with pytest.raises(AdapterError, match="Pad it to 16"):
        TokenLayout.of(12, 4)
    with pytest.raises(ValueError, match="ends that rise"):
        packed_attention(x, x, x, ends=[3, 7], scale=1)


HYBRID = {"context_parallel_algo": "hybrid_cp_algo"}


# Releases differ in the field's name.
(DYNAMIC,) = {"hybrid_context_parallel", "dynamic_context_parallel"} & {
    field.name for field in fields(TransformerConfig)
}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context_parallel_algo": "ulysses_cp_algo"}, "Use 4 or 8 heads, or .* 1 or 2"),
        ({"cp_comm_type": ["p2p", "a2a"]}, "Use 4 or 8 heads"),
        (HYBRID | {"ulysses_degree_in_cp": 2, "tensor_model_parallel_size": 2}, "Use 4 or 8 heads"),
        (HYBRID, "needs a --ulysses-degree-in-cp that divides"),
        (HYBRID | {"ulysses_degree_in_cp": 3}, "Use --ulysses-degree-in-cp 1 or 2"),
        (
            HYBRID | {"ulysses_degree_in_cp": 1, "hierarchical_context_parallel_sizes": [2, 2]},
            "disagree",
        ),
        ({"ulysses_degree_in_cp": 2}, "would have no effect"),
        ({"context_parallel_algo": "megatron_cp_algo", "cp_comm_type": "a2a"}, "disagree"),
        ({"context_parallel_algo": "mamba_cp_algo"}, "Use 4 or 8 heads, or fewer ranks"),
        ({"context_parallel_algo": "adaptive_cp_algo"}, "S x S mask"),
        ({"context_parallel_algo": "ring"}, "ring is unknown"),
        ({"cp_comm_type": "ring"}, "ring is unknown"),
        ({"use_flash_attn": False}, "needs flash attention"),
        ({DYNAMIC: True}, "--hybrid-context-parallel is not supported"),
    ],
)
def test_a_config_that_cannot_work_is_refused(options, cause):
    with pytest.raises(AdapterError, match=cause):
        TransformerConfig(**SIZES, context_parallel_size=4, **options)

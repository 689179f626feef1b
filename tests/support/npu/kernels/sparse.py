"""The lightning indexer and sparse flash attention, in the BSND layout."""

import torch

from tests.support.npu.kernels.registry import kernel, require


def _require_halves(*tensors):
    for x in tensors:
        require(x.dtype in (torch.float16, torch.bfloat16), "dtype must be float16 or bfloat16")
        require(x.is_contiguous() and x.dim() == 4, "tensors must be contiguous, with 4 axes")


@kernel
def npu_lightning_indexer(query, key, weights, sparse_count, sparse_mode, **_):
    """-> indices [B, S, 1, count], values. What follows a row's last key is not documented."""
    _require_halves(query, key)
    require(query.size(2) <= 64 and key.shape[2:] == (1, 128), "at most 64 heads of 128, one key")
    require(sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "sparse_count")
    require(weights.is_contiguous() and sparse_mode == 3, "contiguous weights, and causal")
    products = torch.einsum("bshd,btd->bsht", query.float(), key[:, :, 0].float()).relu()
    scores = torch.einsum("bsh,bsht->bst", weights.float(), products)
    seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril(key.size(1) - query.size(1))
    values, best = scores.masked_fill(~seen, -torch.inf).topk(sparse_count)
    return best.masked_fill(values.isinf(), 10**9).int()[:, :, None], query.new_empty(0)


def _scores(query, key, query_rope, key_rope, sparse_indices, scale_value, sparse_mode, **given):
    """[B, S, N, T], with the whole queries and keys."""
    _require_halves(query, key, query_rope, key_rope)
    require((key.shape[2:], key_rope.shape[2:]) == ((1, 512), (1, 64)), "one head of 512 + 64")
    require(query.size(2) in (1, 2, 4, 8, 16, 32, 64, 128), "heads must be a power of two")
    require(sparse_indices.dtype == torch.int32 and sparse_indices.is_contiguous(), "int32 indices")
    require(((sparse_indices < 0).int().diff() >= 0).all(), "valid indices must come first")
    require((sparse_mode, given["attention_mode"], given["sparse_block_size"]) == (0, 2, 1), "mode")
    q = torch.cat((query, query_rope), -1).float()
    k = torch.cat((key, key_rope), -1).float()[:, :, 0]
    chosen = (sparse_indices[..., None] == torch.arange(key.size(1))).any(-2)
    return (scale_value * q @ k[:, None].mT).masked_fill(~chosen, -torch.inf), q, k


@kernel
def npu_sparse_flash_attention(value, return_softmax_lse, **given):
    """-> out, softmax_max and softmax_sum, both [B, 1, S, N]."""
    require(value.data_ptr() == given["key"].data_ptr(), "key and value must be one tensor")
    require(return_softmax_lse, "training needs the statistics")
    scores, _, k = _scores(**given)
    maximum = scores.amax(-1)
    out = (scores.softmax(-1) @ k[:, None, :, :512]).to(value.dtype)
    return out, maximum[:, None], (scores - maximum[..., None]).exp().sum(-1)[:, None]


@kernel
def npu_sparse_flash_attention_grad(value, d_out, out, softmax_max, softmax_sum, **given):
    """-> the gradients of query, key, value, query_rope and key_rope."""
    scores, q, k = _scores(**given)
    p = (scores - softmax_max[:, 0, ..., None]).exp() / softmax_sum[:, 0, ..., None]
    d_out = d_out.float()
    d_p = d_out @ k[:, None, :, :512].mT - (d_out * out).sum(-1, keepdim=True)
    d_scores = given["scale_value"] * p * d_p
    dq = (d_scores @ k[:, None]).split(512, -1)
    dk = torch.einsum("bsnt,bsnd->btd", d_scores, q)[:, :, None].split(512, -1)
    dv = torch.einsum("bsnt,bsnd->btd", p, d_out)[:, :, None]
    return tuple(x.to(value.dtype).contiguous() for x in (dq[0], dk[0], dv, dq[1], dk[1]))

"""permuted[places[i]] = tokens[i // k], with the copies sorted by their index."""

import torch

from tests.support.npu.kernels.registry import kernel, require, require_floats


@kernel
def npu_moe_token_permute(tokens, indices, num_out_tokens, padded_mode):
    """tokens [T, H], indices [T, k] -> [T * k, H], int32 [T * k]."""
    require_floats(tokens)
    require(not padded_mode, "there is no padded mode")
    require(tokens.dim() == 2 and indices.dim() in (1, 2), "tokens must be 2D, indices 1D or 2D")
    require(indices.dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    require(len(indices) == len(tokens), "one row of indices for each token")
    top_k, flat = indices.shape[1] if indices.dim() == 2 else 1, indices.flatten()
    require(top_k < 512 and len(flat) < 16777215, "too many indices")
    require(((flat >= 0) & (flat < 16777215)).all(), "indices must lie in [0, 16777215)")
    # The order of ties is undocumented, so this one is the reverse of the obvious.
    order = flat.argsort(descending=True, stable=True).flip(0)
    kept = order[: num_out_tokens or None]
    places = torch.full_like(flat, -1, dtype=torch.int32)  # So is the place of a dropped copy.
    places[kept] = torch.arange(len(kept), dtype=torch.int32)
    return tokens[kept // top_k], places


@kernel
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode, restore_shape):
    """permuted_tokens [T * k, H], probs [T, k] -> [T, H]. Without probs, k is 1."""
    require_floats(permuted_tokens)
    require(not padded_mode and restore_shape is None, "there is no padded mode")
    require(
        permuted_tokens.dim() == 2 and permuted_tokens.numel() > 0, "rows must be 2D, not empty"
    )
    require(sorted_indices.dtype == torch.int32, "sorted_indices must be int32")
    every = torch.arange(len(permuted_tokens), dtype=torch.int32)
    require(torch.equal(sorted_indices.sort().values, every), "each row must be named once")
    rows = permuted_tokens[sorted_indices]
    if probs is None:
        return rows
    require_floats(probs)
    require(probs.dim() == 2 and probs.shape[1] <= 512, "probs must be [T, k], with k <= 512")
    return (rows.float().unflatten(0, probs.shape) * probs[..., None]).sum(1).to(rows.dtype)


@kernel
def _npu_moe_token_unpermute(permuted_tokens, **rest):
    """What the public operator calls, to get a derivative."""
    return npu_moe_token_unpermute(permuted_tokens, **rest), permuted_tokens.clone()

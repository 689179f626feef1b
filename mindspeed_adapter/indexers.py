"""Which layers have an indexer. This imports neither torch nor Megatron."""

from typing import Any

INDEXED_RATIO = 4  # DeepSeek-V4's blocks of this size overlap, and an indexer chooses among them.


def index_pattern(settings: Any) -> str:
    """F for each layer that makes its own choice of keys, and S for one that takes the last."""
    period = max(settings.dsa_indexer_topk_freq or 1, 1)
    offset = max(settings.dsa_indexer_skip_topk_offset or 0, 1)
    kinds = ("FS"[max(n + 1 - offset, 0) % period > 0] for n in range(settings.num_layers or 0))
    return settings.index_topk_pattern or "".join(kinds)


def count_indexers(config: Any) -> int:
    if config.kv_compress:
        return config.compress_ratios.count(INDEXED_RATIO)
    return index_pattern(config).count("F") + (config.mtp_num_layers or 0)

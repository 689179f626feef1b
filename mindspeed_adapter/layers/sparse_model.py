"""What a model with sparse or compressed attention needs beyond its layers."""

from typing import Any

import torch
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from mindspeed_adapter.errors import AdapterError
from mindspeed_adapter.indexers import index_pattern
from mindspeed_adapter.layers.hyper_connections import connect_streams
from mindspeed_adapter.layers.indexer import log_loss
from mindspeed_adapter.layers.whole_sequence import share_batch
from mindspeed_adapter.messages import script_flag
from mindspeed_adapter.platforms.devices import default_device


def complete(model: Any) -> None:
    config = model.config
    _check_stages(config)
    share_batch(model.decoder, model.embedding if model.pre_process else None)
    for number, depth in enumerate(model.mtp.layers if getattr(model, "mtp_process", 0) else ()):
        share_batch(depth.mtp_model_layer)
        for module in depth.modules():
            if hasattr(module, "attach_loss"):  # Its loss is logged after the other layers'.
                module.layer_number = config.num_layers + number + 1
    if config.kv_compress:
        connect_streams(model, script_flag("unpadded_vocab_size") or model.vocab_size)
    if config.dsa_indexer_loss_coeff:  # Every stage must join the sum, with an indexer or not.
        log_loss(config, torch.zeros((), device=default_device()), 1)


def _check_stages(config: Any) -> None:
    """Every rank checks every stage, so that all of them stop."""
    chunks, pattern = config.virtual_pipeline_model_parallel_size, index_pattern(config)
    stages = [
        (get_transformer_layer_offset(config, *stage), get_num_layers_to_build(config, *stage))
        for chunk in (range(chunks) if chunks else [None])
        for stage in ((chunk, rank) for rank in range(config.pipeline_model_parallel_size))
    ]
    if stages[0][1] < config.n_hash_layers:
        raise AdapterError(
            f"Only the first pipeline stage has the tokens, by which {config.n_hash_layers} layers "
            f"choose their experts, and it has {stages[0][1]} layers. Give it more."
        )
    if cut := [first for first, count in stages if count and pattern[first] == "S"]:
        owners = ", ".join(str(n) for n, kind in enumerate(pattern) if kind == "F")
        raise AdapterError(
            f"A pipeline stage starts at layer {cut[0]}, which takes an earlier layer's choice of "
            f"keys. With --pipeline-model-parallel-layout, start stages at layers among: {owners}."
        )

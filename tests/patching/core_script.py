"""A script that uses only megatron.core. Its first argument says which import comes first."""

import dataclasses
import json
import multiprocessing
import pickle
import sys

if __name__ == "__main__" and sys.argv[1] == "adapter":
    import mindspeed_adapter

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer import TransformerConfig


@dataclasses.dataclass
class TheirConfig(TransformerConfig):
    note: str = ""


def describe(queue=None):
    from megatron.core.fusions import fused_bias_dropout, fused_bias_swiglu

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TheirConfig(
        num_layers=1,
        hidden_size=32,
        num_attention_heads=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        bias_dropout_fusion=True,
        recompute_norm=True,
    )
    config = pickle.loads(pickle.dumps(dataclasses.replace(config, note="kept")))
    spec = get_gpt_layer_with_transformer_engine_spec()
    model = GPTModel(config, spec, 64, 16, position_embedding_type="rope").to("cuda")
    tokens = torch.arange(16, device="cuda")[None]
    loss = model(tokens, tokens, None, labels=tokens + 1).mean()
    loss.backward()
    fused = (
        fused_bias_dropout.bias_dropout_add_fused_train,
        fused_bias_swiglu.SwiGLUFunction.forward,
        fused_bias_swiglu.swiglu,
    )
    found = {
        "classes": sorted({type(module).__name__ for module in model.modules()}),
        "copied name": type(apply_rotary_pos_emb).__name__,
        "compiled": any(hasattr(each, "_torchdynamo_orig_callable") for each in fused),
        "loss": loss.item(),
        "gradient": model.embedding.word_embeddings.weight.grad.norm().item(),
    }
    return queue.put(found) if queue else found


if __name__ == "__main__":
    import mindspeed_adapter  # noqa: F401

    reports = [describe()]
    if "spawn" in sys.argv:
        # The worker runs this file's top again, which there has no import of the adapter.
        context = multiprocessing.get_context("spawn")
        queue = context.Queue()
        context.Process(target=describe, args=(queue,)).start()
        reports.append(queue.get(timeout=200))
    print(json.dumps(reports))
